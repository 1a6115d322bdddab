from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

import meshtrace
from meshtrace import opaque, sharding
from meshtrace._torch.dtensor import NormPartial
from meshtrace._torch.version import torch_version
from meshtrace.doctor import faults as doctor
from meshtrace.doctor import probes

#: The probes switch these patches off, so this also shows that each is still needed:
#: "export-ops", "export-guards", "dynamic-sizes", "traceable-specs".
FIXED_IN = {"opaque-spec-members": (2, 15)}


def test_doctor_finds_the_faults_of_this_torch(cli):
    result = cli("doctor", "--format", "json")
    (report,) = result.json
    assert result.code == 0 and len(report["faults"]) >= 16
    for fault in report["faults"]:
        fixed = torch_version() >= FIXED_IN.get(fault["name"], (9, 9))
        assert fault["status"] == ("absent" if fixed else "present"), fault


def other_dim_rule(op):
    sharding.register_rule(op, lambda x, dim: [f"S({1 - dim}) -> S({1 - dim})"])


#: The arguments that make a probe use the remedy that the doctor names. The probes that take none
#: have a remedy that is installed.
REMEDIES = {
    "compiled_wrong_group": {"compile": meshtrace.compile},
    "eager_wrong_group": {"twin_axis": "other"},
    "shared_graph_cache": {"compile": meshtrace.compile},
    "mesh_copy": {"deepcopy": opaque.deepcopy},
    "opaque_spec_members": {"install": opaque.install},
    "export_fails": {"export": meshtrace.export},
    "decomposition_doubles": {"export": meshtrace.export},
    "export_embedding": {"export": meshtrace.export},
    "export_without_state": {"export": meshtrace.export},
    "export_dynamic_batch": {"export": meshtrace.export},
    "rule_ignores_scalars": {"register": other_dim_rule},
    "rule_is_ignored": {"register": partial(sharding.register_rule, rows=[], replace=True)},
    "subclass_is_lost": {"base": sharding.DTensorBase},
}
INSTALLS = {
    "meshtrace.opaque.install": opaque.install,
    "meshtrace.sharding.install": sharding.install,
}


def unrelated(*args, **kwargs):
    raise AssertionError("unrelated")


def run_broken(name, mesh):
    """Run a probe so that the very step that it watches fails, for a reason of our own."""
    probe, remedy = getattr(probes, name), REMEDIES.get(name, {})
    if "export" in remedy or "deepcopy" in remedy or "register" in remedy:
        return probe(mesh, **dict.fromkeys(remedy, unrelated))
    if "compile" in remedy:
        return probe(mesh, compile=lambda fn, **options: unrelated)
    if "install" in remedy:
        with mock.patch.object(torch, "compile", return_value=mock.Mock()) as compile:
            return probe(mesh, install=partial(compile().configure_mock, side_effect=unrelated))
    owner, step = {
        "eager_wrong_group": (DTensor, "__mul__"),
        "placement_reprs": (NormPartial, "__fx_repr__"),
        "view_scrambles": (DTensor, "view"),
        "plans_enumerated": (DTensor, "__matmul__"),
        "subclass_is_lost": (DTensor, "__add__"),
    }[name]
    with mock.patch.object(owner, step, unrelated):
        return probe(mesh)


@pytest.mark.parametrize("name", doctor.FAULTS)
def test_a_probe_sees_neither_an_unrelated_error_nor_a_remedied_fault(name):
    install = None if name in REMEDIES else INSTALLS[doctor.FAULTS[name][1]]

    def on_rank(mesh):
        with pytest.raises(AssertionError, match="unrelated"):
            run_broken(name, mesh)
        if install:
            install()
        return getattr(probes, name)(mesh, **REMEDIES.get(name, {}))

    assert not doctor.saw_the_fault(*meshtrace.run(on_rank, {"tp": 2}, timeout=120))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("compiled_wrong_group", {"compile": lambda fn, **options: lambda *args: None}),
        ("rule_ignores_scalars", {"register": partial(sharding.register_rule, rows=[])}),
    ],
)
def test_a_probe_whose_experiment_did_not_take_place_cannot_tell(name, arguments):
    with pytest.raises(meshtrace.RankError, match="cannot tell"):
        meshtrace.run(lambda mesh: getattr(probes, name)(mesh, **arguments), {"tp": 2})


def test_a_probe_that_raises_is_unknown(cli, monkeypatch):
    monkeypatch.setattr("meshtrace.api.doctor.FAULTS", {"no_such_probe": ("a fault", "a remedy")})
    (report,) = cli("doctor", "--format", "json").json
    assert [fault["status"] for fault in report["faults"]] == ["unknown"]
