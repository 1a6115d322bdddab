"""The registry, and the way that patches are put on and taken off."""

import random
from contextlib import ExitStack

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import meshtrace
from meshtrace import opaque, sharding
from meshtrace._torch.dtensor import propagator
from meshtrace._torch.patch_stack import ABSENT, replaced_entry, wrapped_attribute
from meshtrace._torch.patches import REGISTRY
from meshtrace._torch.patching import Patch, PatchTarget, Scope
from meshtrace._torch.version import torch_version
from tools import write_patches


@pytest.mark.parametrize("inherited", [False, True])
def test_any_order_of_undoing_leaves_just_the_other_layers(inherited):
    class Base:
        def name(self):
            return "stock"

    owner = type("Child", (Base,), {}) if inherited else Base
    stock, table, rng = dict(vars(owner)), {"key": "stock"}, random.Random(0)
    live = {}
    for number in range(300):
        if live and rng.random() < 0.5:
            live.pop(rng.choice(list(live))).close()
        else:
            wrap = lambda original, n=number: lambda self: f"{original(self)} {n}"  # noqa: E731
            live[number] = stack = ExitStack()
            stack.enter_context(wrapped_attribute(owner, "name", wrap))
            stack.enter_context(replaced_entry(table, "key", number or ABSENT))
        assert owner().name().split() == ["stock", *map(str, live)]
        assert table.get("key", 0) == max(live, default="stock")
    for stack in live.values():
        stack.close()
    assert (dict(vars(owner)), table) == (stock, {"key": "stock"})


def test_install_inside_a_recorded_block(mesh, tmp_path):
    stock = dict(vars(DeviceMesh))
    with meshtrace.record(tmp_path, mesh):
        opaque.install()
    try:
        made = DeviceMesh("cpu", [0, 1], mesh_dim_names=("made later",))
        source, names = opaque.fx_repr(made)
        assert eval(source, names) is made  # The patch that stays still tracks meshes.
    finally:
        opaque.uninstall()
    assert dict(vars(DeviceMesh)) == stock


def test_a_rule_that_outlasts_the_view_rules():
    stock = dict(propagator().op_strategy_funcs)
    sharding.install()
    sharding.register_rule(torch.ops.aten.view.default, [], replace=True)
    sharding.install(views=False)
    assert torch.ops.aten.view.default not in propagator().op_strategy_funcs
    sharding.uninstall()
    assert propagator().op_strategy_funcs == stock


@pytest.mark.parametrize(
    "gone",
    [
        PatchTarget("torch.utils", "gone"),
        PatchTarget("torch.utils:Gone", "x"),
        PatchTarget("torch.gone", "x"),
    ],
)
def test_a_target_that_has_left_torch_fails_and_changes_nothing(gone, monkeypatch):
    stock = torch.utils.swap_tensors
    patch = Patch("mine", Scope.TRACING, (PatchTarget("torch.utils", "swap_tensors"), gone), "")
    with pytest.raises(meshtrace.MeshtraceError) as error, patch.applied(lambda _: None):
        pass
    assert f"torch {torch.__version__} has no {gone}, which the patch mine needs" in str(
        error.value
    )
    assert torch.utils.swap_tensors is stock
    with pytest.raises(meshtrace.MeshtraceError):
        patch.is_wanted()
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "mine")
    with patch.applied(lambda _: None):
        assert torch.utils.swap_tensors is stock and not patch.is_wanted()


def test_additions_and_targets_of_other_versions_may_be_missing():
    targets = (
        PatchTarget("torch.utils", "new", addition=True),
        PatchTarget("torch", "old", until=(2, 0)),
    )
    with Patch("mine", Scope.TRACING, targets, "").applied(lambda original: [original]):
        assert torch.utils.new == [None] and not hasattr(torch, "old")
    assert not hasattr(torch.utils, "new")


def test_a_trace_says_which_target_is_gone(cli, write):
    write(
        "model.py",
        """
        del torch._dynamo.convert_frame.get_and_maybe_log_recompilation_reasons
        step = meshtrace.program({"tp": 2})(lambda mesh: (dist.barrier, ()))
        """,
    )
    result = cli("trace", "model.py")
    assert result.code == 1 and f"torch {torch.__version__} has no" in result.out


@pytest.mark.parametrize("patch", REGISTRY.values(), ids=REGISTRY)
def test_the_declared_versions_are_those_that_have_the_target(patch):
    for target in patch.targets:
        if target.is_in(torch_version()):
            assert target.addition or hasattr(patch.owner_of(target), target.attribute)
        elif target.since:
            with pytest.raises(meshtrace.MeshtraceError):
                patch.owner_of(target)


def test_the_page_is_current():
    assert write_patches.PAGE.read_text() == write_patches.page(), "run make docs"
