"""Private names of ``torch.cuda``, and the bindings that every build has for any accelerator."""

import sys
from types import ModuleType

import torch
import torch.cuda.nccl
from torch._dynamo import trace_rules
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.utils import common_constant_types
from torch._dynamo.variables.ctx_manager import CUDADeviceVariable
from torch._dynamo.variables.streams import CudaStreamVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._dynamo.variables.user_defined import UserDefinedClassVariable
from torch.cuda import _parse_visible_devices as visible_devices
from torch.nn.attention import _registry

__all__ = ["visible_devices"]

#: Where Dynamo has copied a binding or a class: the owner, its name there, and its own name.
IN_DYNAMO = (
    (CudaInterface, "Stream", "Stream"),
    (CudaInterface, "Event", "Event"),
    (CudaInterface, "get_raw_stream", "getCurrentRawStream"),
    (CudaInterface, "exchange_device", "exchangeDevice"),
    (CudaInterface, "maybe_exchange_device", "maybeExchangeDevice"),
    (CUDADeviceVariable, "_exchange_fn", "exchangeDevice"),
    (CUDADeviceVariable, "_maybe_exchange_fn", "maybeExchangeDevice"),
    (CudaStreamVariable, "_cpython_type", "Stream"),
)

BINDINGS = torch._C
set_tensor_type = torch._C._set_default_tensor_type
convolution_format = torch._C._conv_determine_backend_memory_format
allocator_settings = torch._C._accelerator_getAllocatorSettings
current_device = torch._C._accelerator_getDeviceIndex
set_device = torch._C._accelerator_setDeviceIndex
current_stream = torch._C._accelerator_getStream
set_stream = torch._C._accelerator_setStream
memory_stats = torch._C._accelerator_getDeviceStats
memory_info = torch._C._accelerator_getMemoryInfo
reset_peak_memory = torch._C._accelerator_resetPeakStats


def forget_device_count() -> None:
    torch.cuda._cached_device_count = None


def tell_dynamo(package: str, properties: type) -> None:
    """Let Dynamo take a package's code for torch's own, and forget that there was no GPU."""
    trace_rules.add(package)
    common_constant_types.add(properties)
    torch.get_device_module.cache_clear()
    trace_rules.clear_lru_cache()
    TorchInGraphFunctionVariable._get_handlers.cache_clear()
    UserDefinedClassVariable._in_graph_classes.cache_clear()


def cudnn_module() -> ModuleType:
    """Return the module that ``torch.backends.cudnn`` wraps."""
    return sys.modules["torch.backends.cudnn"].m


def flash_attention_versions() -> tuple[ModuleType, str]:
    """Return where torch keeps, for each version, the function that registers its kernels."""
    return _registry, "_FLASH_ATTENTION_IMPLS"
