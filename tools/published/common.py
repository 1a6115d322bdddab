"""What the rebuilt jobs share. Each gets its run's settings as JSON, and never sees its result."""

import json
import os
import sys
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist


def start(**defaults: object) -> SimpleNamespace:
    warnings.simplefilter("ignore")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    return SimpleNamespace(**defaults | json.loads(sys.argv[1]))
