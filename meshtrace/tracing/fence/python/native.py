"""Libraries that open files in native code, past Python's functions, get the real path."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, reduce
from types import ModuleType
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from meshtrace._torch import patches
from meshtrace._torch.patch_stack import standing_for
from meshtrace._torch.patching import after_import, together
from meshtrace.tracing.fence.python.redirects import Redirects


class _Native(NamedTuple):
    module: str
    name: str
    #: The position and the name of the argument that is a path.
    position: int
    keyword: str
    #: ``mode`` leaves it to the next argument, which is ``"r"`` or false for reading.
    access: Literal["reads", "writes", "changes", "mode"]


_NATIVE = (
    _Native("torch", "_C.PyTorchFileWriter", 0, "", "writes"),
    _Native("torch", "_C.PyTorchFileReader", 0, "", "reads"),
    _Native("torch", "_C.import_ir_module", 1, "", "reads"),
    _Native("torch", "UntypedStorage.from_file", 0, "filename", "mode"),
    _Native("torch", "from_file", 0, "filename", "mode"),
    _Native("torch", "jit.RecursiveScriptModule.save", 1, "f", "writes"),
    _Native("torch", "jit.ScriptFunction.save", 1, "filename", "writes"),
    _Native("torch", "_C._autograd._ProfilerResult.save", 1, "", "writes"),
    _Native("safetensors", "serialize_file", 1, "filename", "writes"),
    _Native("safetensors", "safe_open", 0, "filename", "reads"),
    _Native("tokenizers", "Tokenizer.save", 1, "path", "writes"),
    _Native("tokenizers", "Tokenizer.from_file", 0, "path", "reads"),
    _Native("sqlite3", "connect", 0, "database", "changes"),
    _Native("sqlite3.dbapi2", "connect", 0, "database", "changes"),
    _Native("pyarrow", "memory_map", 0, "path", "mode"),
    _Native("pyarrow", "OSFile", 0, "path", "mode"),
    _Native("pyarrow.parquet", "write_table", 1, "where", "writes"),
    _Native("pyarrow.parquet", "read_table", 0, "source", "reads"),
    _Native("h5py", "File", 0, "name", "mode"),
)
_FLAGS = {
    "reads": os.O_RDONLY,
    "writes": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "changes": os.O_RDWR | os.O_CREAT,
    "mode": os.O_RDWR | os.O_CREAT,
}
_READING = (None, False, "r", "rb")
#: CPython's Py_TPFLAGS_BASETYPE.
_MAY_BE_SUBCLASSED = 1 << 10


def _real_uri(uri: str, redirects: Redirects) -> str:
    """Return sqlite's ``file:PATH?OPTIONS`` with the real path in it."""
    parts = urlsplit(uri)
    mode, path = dict(parse_qsl(parts.query)).get("mode"), unquote(parts.path)
    if mode == "memory" or path in ("", ":memory:"):
        return uri
    real = redirects.real_path(path, _FLAGS["reads" if mode == "ro" else "changes"])
    return f"file:{quote(real)}?{parts.query}"


def _with_real_path(native: _Native, redirects: Redirects, original: Any) -> Callable[..., object]:
    def call(*given: Any, **kwargs: Any) -> object:
        args, at = list(given), native.position
        path = args[at] if at < len(args) else kwargs.get(native.keyword)
        if isinstance(path, str | os.PathLike) and path not in ("", ":memory:"):
            mode = args[at + 1] if at + 1 < len(args) else kwargs.get("mode", kwargs.get("shared"))
            only_reads = native.access == "mode" and mode in _READING
            flags = _FLAGS["reads" if only_reads else native.access]
            if native.keyword == "database" and str(path).startswith("file:"):
                path = _real_uri(str(path), redirects)
            else:
                path = redirects.real_path(path, flags)
            if at < len(args):
                args[at] = path
            else:
                kwargs[native.keyword] = path
        return original(*args, **kwargs)

    is_base = isinstance(original, type) and original.__flags__ & _MAY_BE_SUBCLASSED
    return standing_for(original, call) if is_base else call


def natives_redirected(redirects: Redirects) -> AbstractContextManager[None]:
    def patched(native: _Native, module: ModuleType) -> AbstractContextManager[None]:
        *holders, name = native.name.split(".")
        wrap = partial(_with_real_path, native, redirects)
        return patches.NATIVE_FILES.applied_to(reduce(getattr, holders, module), name, wrap)

    return together(*(after_import(each.module, partial(patched, each)) for each in _NATIVE))
