#!/bin/bash
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
  --rdzv-backend c10d --rdzv-endpoint "$head:29500" megatron_gpt.py --tp 2 --pp 2
