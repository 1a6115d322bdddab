from meshtrace._torch.version import torch_version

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
