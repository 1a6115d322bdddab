"""Each script beside this file, as the job that a team would gate."""

import meshtrace

hf_ddp = meshtrace.job("torchrun --nproc-per-node 2 hf_trainer.py")
hf_fsdp = meshtrace.job("torchrun --nproc-per-node 2 hf_trainer.py --fsdp")
accelerate = meshtrace.job("torchrun --nproc-per-node 2 accelerate_loop.py")
lightning = meshtrace.job("torchrun --nproc-per-node 2 lightning_module.py")
