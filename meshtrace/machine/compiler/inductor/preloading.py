"""Inductor takes seconds to import and to set up its patterns, which forks can share."""

import warnings
from functools import cache

import torch
from torch import fx

from meshtrace.machine.compiler.graph_cache import without_graph_cache


@cache
def preload_inductor() -> None:
    from meshtrace.machine.compiler.inductor.scheduling import compile_with_inductor

    def backend(module: fx.GraphModule, inputs: list[object]) -> object:
        return compile_with_inductor(
            module, inputs, {}, make_runner=lambda _, graph: graph.forward, warn=lambda _: None
        )

    with warnings.catch_warnings(), without_graph_cache():
        warnings.simplefilter("ignore")
        weight = torch.ones(2, 2, requires_grad=True)
        torch.compile(lambda x: (x @ x).relu(), backend=backend)(weight)
