"""Times the export of Llama-3-8B's shapes for training, on one fake rank of 512.

The ratio is to one eager forward and backward of the same model, on the same meta tensors.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from sizes import is_tiny
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

import meshtrace

SIZES = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def main() -> None:
    layers = 1 if is_tiny(__doc__) else 32
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=512)
    mesh = dist.init_device_mesh("cpu", (64, 8), mesh_dim_names=("dp", "tp"))
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=layers, use_cache=False))
        ids = torch.ones(1, 8192, dtype=torch.long)
    styles = {"colwise": ColwiseParallel(), "rowwise": RowwiseParallel()}
    own = model.config.base_model_tp_plan
    plan = {f"model.{name}": styles[style] for name, style in own.items()}
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model, mesh["tp"], plan, src_data_rank=None)

    mask = torch.ones(1, 1, 8192, 8192, dtype=torch.bool, device="meta")
    given = {"input_ids": ids, "attention_mask": mask}
    _, eager = timed(lambda: model(**given).logits.sum().backward())
    program, exported = timed(lambda: meshtrace.export(model, (), given, training=True))
    with tempfile.TemporaryDirectory() as folder:
        _, saved = timed(lambda: meshtrace.save(program, Path(folder, "llama.mtp")))
        size = Path(folder, "llama.mtp").stat().st_size
    print(f"eager step {eager:.1f} s; export {exported:.1f} s, {exported / eager:.1f} times that")
    print(f"save {saved:.1f} s; {len(program.graph.nodes)} nodes in {size >> 10} KiB")


if __name__ == "__main__":
    main()
