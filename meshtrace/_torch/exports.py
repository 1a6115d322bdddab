"""Private names of torch.export and FX."""

import torch._higher_order_ops.wrap  # noqa: F401  It registers ops that a saved graph may call.
from torch.export.unflatten import _assign_attr as assign_attr
from torch.export.unflatten import _AttrKind as AttrKind
from torch.fx.graph_module import _get_attr as get_attr
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = ["AttrKind", "PythonReferenceAnalysis", "assign_attr", "get_attr", "sympy_interp"]
