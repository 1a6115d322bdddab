"""Saving and loading weights that hold no data, at no cost in memory or disk."""

import io
import json
import os
import sys
import zipfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import IO, Any

import torch
from torch import nn

from meshtrace._torch import frames, patches
from meshtrace._torch.dispatch import (
    FakeTensor,
    as_parameter,
    disable_current_modes,
    fake_mode_is_on,
    storage_number,
)
from meshtrace._torch.patching import after_import, together
from meshtrace.machine.tensors import marks, stand_ins
from meshtrace.machine.tensors.mode import ValuesMode

Function = Callable[..., Any]
#: Apart by this much, the addresses of two storages cannot overlap.
_ADDRESS_BITS = 40


def _pickled_small(_: Function) -> Function:
    def __reduce_ex__(fake: FakeTensor, protocol: int) -> object:
        stand_ins.use(fake)
        with disable_current_modes():
            tensor = stand_ins.stand_in(fake)
            if isinstance(fake, nn.Parameter):
                tensor = as_parameter(tensor, fake.requires_grad)
            return tensor.__reduce_ex__(protocol)

    return __reduce_ex__


def _mapping_the_file(original: Function) -> Function:
    def load(f: object, *args: object, **kwargs: object) -> object:
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            kwargs["mmap"] = True
        return original(f, *args, **kwargs)

    return load


def _with_addresses(original: Function) -> Function:
    """Give each fake storage an address of its own.

    Libraries find tied weights by their address, which is 0 for every fake.
    """

    def data_ptr(storage: torch.UntypedStorage) -> object:
        is_fake = storage.device.type == "meta" and storage.nbytes()
        return storage_number(storage) << _ADDRESS_BITS if is_fake else original(storage)

    return data_ptr


def _with_own_address(original: Function) -> Function:
    def data_ptr(fake: FakeTensor) -> object:
        # torch copies a tensor by `clone`, and not by its storage, only if this gives 0.
        if frames.TENSOR_METHODS.runs(sys._getframe(1)):
            return 0
        if fake_mode_is_on():
            return original(fake)
        return fake.untyped_storage().data_ptr() + fake.storage_offset() * fake.itemsize

    return data_ptr


def _write_safetensors(
    module: ModuleType, file: IO[bytes], tensors: Mapping[str, torch.Tensor], metadata: object
) -> None:
    """Write a safetensors file: the header's length, the header, and the tensors.

    A fake one is a hole.
    """
    names = {dtype: name for name, dtype in module._TYPES.items()}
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
    with disable_current_modes():
        for name, tensor in ordered:
            if marks.has_data(tensor):
                file.seek(start + header[name]["data_offsets"][0])
                file.write(tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes())


def _safetensors_with_holes(module: ModuleType) -> AbstractContextManager[None]:
    def has_fakes(tensors: object) -> bool:
        if not isinstance(tensors, dict) or FakeTensor not in map(type, tensors.values()):
            return False
        if shared := [names for names in module._find_shared_tensors(tensors) if len(names) > 1]:
            raise RuntimeError(f"safetensors cannot save tensors that share memory: {shared}")
        return True

    def to_file(original: Function) -> Function:
        def save_file(tensors: Any, filename: str, metadata: object = None) -> None:
            if not has_fakes(tensors):
                return original(tensors, filename, metadata)
            with open(filename, "wb") as file:
                return _write_safetensors(module, file, tensors, metadata)

        return save_file

    def to_bytes(original: Function) -> Function:
        def save(tensors: Any, metadata: object = None) -> bytes:
            if not has_fakes(tensors):
                return original(tensors, metadata)
            _write_safetensors(module, file := io.BytesIO(), tensors, metadata)
            return file.getvalue()

        return save

    return together(
        patches.SAVE_FAKES.applied_to(module, "save_file", to_file),
        patches.SAVE_FAKES.applied_to(module, "save", to_bytes),
    )


def saving_fakes(mode: ValuesMode) -> AbstractContextManager[None]:
    def fake_again(original: Function) -> Function:
        def _rebuild_tensor(*args: object) -> torch.Tensor:
            with disable_current_modes():
                tensor = original(*args)
            was_fake = tensor.numel() > 1 and not any(tensor.stride())
            is_weight = marks.is_float(tensor) and not marks.is_small(tensor)
            if marks.has_data(tensor) and (was_fake or is_weight):
                return mode.without_values(tensor, contiguous=was_fake)
            return tensor

        return _rebuild_tensor

    return together(
        patches.SAVE_FAKES.applied_at("__reduce_ex__", _pickled_small),
        patches.SAVE_FAKES.applied_at("_rebuild_tensor", fake_again),
        patches.SAVE_FAKES.applied_at("load", _mapping_the_file),
        patches.SAVE_FAKES.applied_at("UntypedStorage.data_ptr", _with_addresses),
        patches.SAVE_FAKES.applied_at("FakeTensor.data_ptr", _with_own_address),
        after_import("safetensors.torch", _safetensors_with_holes),
    )
