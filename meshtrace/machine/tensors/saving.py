"""Saving and loading weights that hold no values, at no cost in memory or disk."""

import importlib
import io
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import IO, Any

import torch

from meshtrace._torch import frames, patches
from meshtrace._torch.dispatch import disable_current_modes, hidden_from_modes, is_plain
from meshtrace._torch.patching import after_import, together
from meshtrace._torch.storages import (
    TAG_SIZE,
    bytes_of,
    has_data,
    is_blank,
    tag_at,
    tag_bytes,
)
from meshtrace.machine.gpu import native
from meshtrace.machine.tensors import blanks, marks, stand_ins
from meshtrace.machine.tensors.listener import Listener

Function = Callable[..., Any]
#: It fills a blank that has no room for its tag, so that a load of it differs from a new weight.
_ODD_BYTE = b"\x3d"


def _pickled_small(listener: Callable[[], Listener], original: Function) -> Function:
    """Pickle a blank as one value, which stands for all its elements."""

    def __reduce_ex__(tensor: torch.Tensor, protocol: int) -> object:
        if tensor.is_sparse or not (is_plain(tensor) and marks.stands_for_weights(tensor)):
            return original(tensor, protocol)
        stand_ins.use(tensor)
        is_sent = frames.sends_objects() or any(
            map(frames.SHARDED_OPTIMIZERS.runs, frames.torchs_callers())
        )
        tag = listener().saving(tensor, is_for_a_file=not is_sent)
        if tag is None and not is_blank(tensor):
            return original(tensor, protocol)
        with disable_current_modes():
            small = stand_ins.stand_in(tensor)
            if tag is not None:
                small = _tagged(small, tag)
            return original(small.requires_grad_(tensor.requires_grad), protocol)

    return __reduce_ex__


def _tagged(stand_in: torch.Tensor, tag: int) -> torch.Tensor:
    """Return a stand-in whose storage has the tag before its one value."""
    start = torch.frombuffer(bytearray(tag_bytes(tag).ljust(16)), dtype=stand_in.dtype)
    both = torch.cat([start, stand_in.as_strided((1,), (1,)).cpu()]).to(stand_in.device)
    return both[-1].expand(stand_in.shape)


def _blank_again(listener: Callable[[], Listener], original: Function) -> Function:
    def _rebuild_tensor(*args: object) -> torch.Tensor:
        with disable_current_modes():
            tensor = original(*args)
            has_one_value = not any(tensor.stride()) or tensor.numel() == 1
            tag = tag_at(tensor.untyped_storage()) if has_one_value else None
            was_blank = (tensor.numel() > 1 and has_one_value) or tag is not None
            is_weight = marks.is_float(tensor) and not marks.is_small(tensor)
            if has_data(tensor) and (was_blank or is_weight):
                like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                tensor = blanks.blank_like(like if was_blank else tensor, tensor.device)
        if tag is not None:
            listener().loaded(tensor, tag)
        return tensor

    return _rebuild_tensor


def _without_copying(original: Function) -> Function:
    """Put a loaded storage on its GPU as it is. A copy would read all of a mapped file."""

    def default_restore_location(storage: torch.UntypedStorage, location: str) -> object:
        if not (location.startswith("cuda") and storage.nbytes() and native.is_loaded()):
            return original(storage, location)
        with hidden_from_modes():
            index = original(torch.UntypedStorage(0), location).device.index
            return native.on_gpu(bytes_of(storage), index).untyped_storage()

    return default_restore_location


def _mapping_the_file(original: Function) -> Function:
    def load(f: object, *args: object, **kwargs: object) -> object:
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            kwargs["mmap"] = True
        return original(f, *args, **kwargs)

    return load


def write_safetensors(
    file: IO[bytes],
    tensors: Mapping[str, torch.Tensor],
    metadata: object,
    listener: Listener | None = None,
) -> None:
    """Write a safetensors file: the header's length, the header, and the tensors.

    A blank one is a hole.
    """
    names = {
        dtype: name for name, dtype in importlib.import_module("safetensors.torch")._TYPES.items()
    }
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    ordered, end = sorted(tensors.items(), key=lambda item: -item[1].itemsize), 0
    for name, tensor in ordered:
        stand_ins.use(tensor)
        offsets = [end, end := end + tensor.numel() * tensor.itemsize]
        header[name] = {
            "dtype": names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    start = file.write(len(text).to_bytes(8, "little") + text)
    file.seek(start + end - 1)
    file.write(b"\0" if end else text[-1:])
    for name, tensor in ordered:
        file.seek(start + header[name]["data_offsets"][0])
        is_told = listener and marks.stands_for_weights(tensor)
        tag = listener.saving(tensor, is_for_a_file=True) if listener and is_told else None
        if tag is not None and tensor.nbytes >= TAG_SIZE:
            file.write(tag_bytes(tag))
        elif has_data(tensor):
            with disable_current_modes():
                file.write(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        elif tag is not None:
            file.write(_ODD_BYTE * tensor.nbytes)


def _safetensors_with_holes(
    listener: Callable[[], Listener], module: ModuleType
) -> AbstractContextManager[None]:
    def has_blanks(tensors: object) -> bool:
        if not isinstance(tensors, dict) or not any(
            torch.is_tensor(each) and marks.stands_for_weights(each) for each in tensors.values()
        ):
            return False
        if shared := [names for names in module._find_shared_tensors(tensors) if len(names) > 1]:
            raise RuntimeError(f"safetensors cannot save tensors that share memory: {shared}")
        return True

    def to_file(original: Function) -> Function:
        def save_file(tensors: Any, filename: str, metadata: object = None) -> None:
            if not has_blanks(tensors):
                return original(tensors, filename, metadata)
            with open(filename, "wb") as file:
                return write_safetensors(file, tensors, metadata, listener())

        return save_file

    def to_bytes(original: Function) -> Function:
        def save(tensors: Any, metadata: object = None) -> bytes:
            if not has_blanks(tensors):
                return original(tensors, metadata)
            write_safetensors(file := io.BytesIO(), tensors, metadata, listener())
            return file.getvalue()

        return save

    return together(
        patches.SAVE_BLANKS.applied_to(module, "save_file", to_file),
        patches.SAVE_BLANKS.applied_to(module, "save", to_bytes),
    )


def saving_blanks(listener: Callable[[], Listener]) -> AbstractContextManager[None]:
    patch = patches.SAVE_BLANKS
    return together(
        patch.applied_at("__reduce_ex__", partial(_pickled_small, listener)),
        patch.applied_at("_rebuild_tensor", partial(_blank_again, listener)),
        patch.applied_at("load", _mapping_the_file),
        patch.applied_at("default_restore_location", _without_copying),
        after_import("safetensors.torch", partial(_safetensors_with_holes, listener)),
    )
