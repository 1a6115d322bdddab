import importlib
import inspect
from pathlib import Path
from types import CodeType

import pytest
import torch
import torch.distributed as dist

import meshtrace
from meshtrace._torch import frames
from meshtrace._torch.frames import CodeOwner, Part, owner_of
from tests.builders import line_of

PARTS = {
    part
    for value in vars(frames).values()
    for part in (
        [value] if isinstance(value, Part) else value if isinstance(value, tuple | dict) else ()
    )
    if isinstance(part, Part)
}


def qualnames(code):
    yield code.co_qualname
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from qualnames(inner)


@pytest.mark.parametrize("part", sorted(PARTS, key=str), ids=lambda part: f"{part[0]}:{part[1]}")
def test_each_part_is_in_this_torch(part):
    module = importlib.import_module(part.module.removesuffix("_").removesuffix("."))
    assert part.module.endswith((".", "._")) or part.holds(module.__file__)
    if part.qualname:
        names = set(qualnames(compile(inspect.getsource(module), "", "exec")))
        assert any(
            n.startswith(part.qualname) if part.is_prefix else n == part.qualname for n in names
        )


@pytest.mark.parametrize(
    "name",
    [
        "run_node",
        "_engine_run_backward",
        "redistribute_local_tensor",
        "_redistribute_backward",
        "shard_dim_alltoall",
        "FSDPParameters",
    ],
)
def test_a_users_function_may_have_the_name_of_one_of_torchs(name):
    @meshtrace.program({"dp": 2}, compile="manual")
    def program(mesh):
        def step(x):
            dist.all_gather([x.clone(), x.clone()], x)
            return x

        step.__code__ = step.__code__.replace(co_name=name, co_qualname=name)
        return step, (torch.ones(2),)

    (call,) = meshtrace.trace(program, [0]).collectives()
    assert call.cause == meshtrace.Cause("direct", by="user") and "all_gather" in line_of(
        call.source
    )


def test_whose_file_it_is(tmp_path, monkeypatch):
    from torch._inductor.codecache import write

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    graph = torch.fx.symbolic_trace(lambda x: x + 1)
    for file, owner in {
        write("pass", "py")[1]: CodeOwner.GENERATED,
        graph.forward.__code__.co_filename: CodeOwner.GENERATED,
        torch.__file__: CodeOwner.TORCH,
        frames.__file__: CodeOwner.MESHTRACE,
        inspect.__file__: CodeOwner.PYTHON,
        pytest.__file__: CodeOwner.USER,
        str(Path(torch.__file__).parent.with_name("torchtitan") / "train.py"): CodeOwner.USER,
        "/home/torchinductor_notes/eval_with_key.py": CodeOwner.USER,
        "/home/meshtrace/tracing/capture/my_typing_extensions.py": CodeOwner.USER,
    }.items():
        assert owner_of(file) is owner, file
