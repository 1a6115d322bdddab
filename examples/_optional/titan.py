"""`-m torchtitan.train`: Llama 3 with each kind of parallelism, and DeepSeek-V3 with experts.

It needs torchtitan 0.4.0 and torch 2.16, so `meshtrace check examples` passes this folder over.
`make titan` installs them and checks it.
"""

import meshtrace

TRAIN = "-m torchtitan.train --module recipes --config"

fsdp = meshtrace.job(f"torchrun --nproc-per-node 8 {TRAIN} fsdp")
tp = meshtrace.job(f"torchrun --nproc-per-node 4 {TRAIN} tp")
cp = meshtrace.job(f"torchrun --nproc-per-node 2 {TRAIN} cp", allow=["recompile"])
pp = meshtrace.job(f"torchrun --nproc-per-node 4 {TRAIN} pp")
experts = meshtrace.job(f"torchrun --nproc-per-node 4 {TRAIN} experts", allow=["recompile"])
