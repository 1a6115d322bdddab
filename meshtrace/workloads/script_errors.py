"""Why a script cannot be traced, where its own error does not say."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from meshtrace.errors import UsageError
from meshtrace.tracing.failures.failure import Raised, chain

_GPU_PACKAGES = re.compile(
    r"flash_attn\w*|apex|amp_C|transformer_engine\w*|deep_ep|deep_gemm|xformers|cupy|cuda|cutlass"
    r"|mamba_ssm|causal_conv1d|flashinfer|pynvml|nvidia|grouped_gemm|fbgemm_gpu|\w+_cuda"
)
_GPU_LIBRARY = re.compile(r"lib(cu|nccl|nv|c10_cuda|torch_cuda)\w*\.so")


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except SystemExit as ending:
        where = f" at {source}" if (source := Raised.of(ending).source) else ""
        how = f"status {ending.code}" if isinstance(ending.code, int) else repr(str(ending.code))
        raise UsageError(f"the script exited{where} with {how}") from None
    except (ImportError, OSError) as error:
        source = Raised.of(error).source
        if source is None and isinstance(error, ImportError):
            raise UsageError(str(error)) from None  # runpy did not find the module.
        for link in chain(error):
            package = (getattr(link, "name", None) or "").partition(".")[0]
            library = _GPU_LIBRARY.search(str(link))
            if library or (isinstance(link, ImportError) and _GPU_PACKAGES.fullmatch(package)):
                raise UsageError(
                    f"the script needs {library[0] if library else package} at {source}, which "
                    "works only with CUDA. Choose the script's path without it, such as torch's "
                    "own attention, or see docs/device.md for a way round."
                ) from None
        raise
