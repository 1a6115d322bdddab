"""What export assumed about dynamic sizes, as a graph of assertions that can be saved."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from meshtrace._torch.dispatch import ASSERT_SCALAR
from meshtrace._torch.exports import PythonReferenceAnalysis, sympy_interp
from meshtrace.opaque.lowering import placeholders


def size_checks(program: ExportedProgram) -> fx.GraphModule:
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    values = [node.meta["val"] for _, node in placeholders(program)]
    inputs = [graph.placeholder(f"input_{index}") for index in range(len(values))]
    sizes = [
        (
            size,
            node if dim is None else graph.call_function(torch.ops.aten.sym_size.int, (node, dim)),
        )
        for node, value in zip(inputs, values, strict=True)
        for dim, size in (enumerate(value.shape) if torch.is_tensor(value) else [(None, value)])
        if isinstance(size, torch.SymInt)
    ]
    symbols = {s.node.expr: fx.Proxy(node, tracer) for s, node in sizes if s.node.expr.is_Symbol}

    def require(text: str, expression: Any, equal_to: fx.Node | None = None) -> None:
        if expression.free_symbols and expression.free_symbols <= symbols.keys():
            value = sympy_interp(PythonReferenceAnalysis, symbols, expression)
            holds = value if equal_to is None else value == fx.Proxy(equal_to, tracer)
            message = f"the program was exported for sizes with {text}"
            graph.call_function(ASSERT_SCALAR, (holds.node, message))

    for size, node in sizes:
        require(f"the same {size} in every input", size.node.expr, node)
    for shape_env in {size.node.shape_env for size, _ in sizes}:
        for guard in shape_env.guards:
            require(str(guard.expr), shape_env.replace(guard.expr))
    graph.output(None)
    return fx.GraphModule(torch.nn.Module(), graph)
