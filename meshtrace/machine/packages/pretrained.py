"""Pretrained models without their weights: safetensors files that hold only their headers."""

import copy
import inspect
import os
import re
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from meshtrace._torch import patches
from meshtrace._torch.patching import after_import, together
from meshtrace.machine.files.caches import HOLLOW_MTIME
from meshtrace.machine.tensors.saving import write_safetensors

Function = Callable[..., Any]
#: The format allows no longer header.
_LONGEST_HEADER = 100_000_000
#: Linux refuses to map a file that is larger than its memory.
_SHARD_BYTES = 2 << 30
_PICKLED_WEIGHTS = re.compile(r"pytorch_model.*\.bin(\.index.*)?")
_TIMEOUT_SECONDS = 60


class _OnlyPickled(BaseException):
    """The model has no safetensors. It passes by the handlers of transformers."""


class _Loading(threading.local):
    is_a_model = False


_loading = _Loading()


def without_weights() -> AbstractContextManager[None]:
    def downloads(module: ModuleType) -> AbstractContextManager[None]:
        return patches.NO_WEIGHTS.applied_to(module, "_download_to_tmp_and_move", _only_headers)

    def checkpoints(module: ModuleType) -> AbstractContextManager[None]:
        return patches.NO_WEIGHTS.applied_to(module, "_get_resolved_checkpoint_files", _or_made_up)

    return together(
        after_import("huggingface_hub.file_download", downloads),
        after_import("transformers.modeling_utils", checkpoints),
    )


def _only_headers(original: Function) -> Function:
    def download(*args: object, **kwargs: object) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        name, target, size = (
            given["filename"],
            Path(given["destination_path"]),
            given["expected_size"],
        )
        if _loading.is_a_model and _PICKLED_WEIGHTS.fullmatch(os.path.basename(name)):
            raise _OnlyPickled
        if not (name.endswith(".safetensors") and size) or "datasets--" in str(target):
            return original(*args, **kwargs)
        if not target.exists():
            header = _header_at(given["url_to_download"], given["headers"])
            with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as file:
                file.write(header)
                file.truncate(size)
            os.utime(file.name, (HOLLOW_MTIME, HOLLOW_MTIME))
            os.replace(file.name, target)
        return None

    return download


def _header_at(url: str, headers: Mapping[str, str]) -> bytes:
    def first(count: int) -> bytes:
        request = urllib.request.Request(url, headers={"Range": f"bytes=0-{count - 1}"})
        for name, value in headers.items():  # A token is for the hub alone.
            request.add_unredirected_header(name, value)
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            return response.read(count)

    return first(8 + min(int.from_bytes(first(8), "little"), _LONGEST_HEADER))


def _or_made_up(original: Function) -> Function:
    def resolve(*args: object, **kwargs: Any) -> object:
        caller, _loading.is_a_model = sys._getframe(1).f_locals, True
        try:
            files, shards = original(*args, **kwargs)
            if not any(map(_is_absent, files or ())):
                return files, shards
        except (OSError, _OnlyPickled):
            pass
        finally:
            _loading.is_a_model = False
        return _files_for(caller["cls"], caller["config"])

    return resolve


def _is_absent(file: str) -> bool:
    """Return whether a file is missing, or is what a clone without Git LFS has in its place."""
    if not os.path.isfile(file):
        return True
    with open(file, "rb") as opened:
        return opened.read(24) == b"version https://git-lfs."


def _files_for(kind: Any, config: Any) -> tuple[list[str], dict[str, Any]]:
    """Write the checkpoint that a model of this class and config would have saved."""
    config = copy.deepcopy(config)
    dtype, config._attn_implementation = getattr(config, "dtype", None), "eager"
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
    with torch.device("meta"), torch.random.fork_rng([]):
        tensors = kind(config).state_dict(keep_vars=True)
    # Of weights that are tied, the first is saved.
    names = {id(tensor): name for name, tensor in reversed(tensors.items())}.values()
    saved = {
        name: tensors[name].detach().to(dtype if tensors[name].is_floating_point() else None)
        for name in reversed(names)
    }
    folder, places = tempfile.mkdtemp(), dict[str, str]()
    for number, shard in enumerate(_shards(saved)):
        with open(path := f"{folder}/model-{number:05}.safetensors", "wb") as file:
            write_safetensors(file, shard, {"format": "pt"})
        places |= dict.fromkeys(shard, path)
    weight_map = {name: os.path.basename(path) for name, path in places.items()}
    return sorted(set(places.values())), {
        "all_checkpoint_keys": list(places),
        "weight_map": weight_map,
    }


def _shards(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if shard and sum(each.nbytes for each in shard.values()) + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor
    yield shard
