"""Each script beside this file, under the launcher that its users type."""

import meshtrace

sft = meshtrace.job("torchrun --nproc-per-node 2 trl_lora.py sft")
sft_fsdp = meshtrace.job("accelerate launch --config_file fsdp2.yaml trl_lora.py sft")
dpo = meshtrace.job("accelerate launch --multi_gpu --num_processes 2 trl_lora.py dpo")

zero1 = meshtrace.job("deepspeed --num_gpus 2 zero.py --stage 1")
zero2_offload = meshtrace.job("deepspeed --num_gpus 2 zero.py --stage 2 --offload")
zero3 = meshtrace.job("deepspeed --num_gpus 2 zero.py --stage 3")
trainer_zero2 = meshtrace.job("deepspeed --num_gpus 2 zero.py --stage 2 --trainer")
trainer_zero3_offload = meshtrace.job(
    "deepspeed --num_gpus 2 zero.py --stage 3 --trainer --offload"
)

megatron = meshtrace.job("sbatch megatron.slurm", budgets=["at most 1 reduce_scatter over dp"])
