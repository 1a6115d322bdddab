"""Loading from the Hugging Face hub by name, against a mock of the hub and of its file host."""

import hashlib

import pytest

from meshtrace.errors import StoppedByFence

COMMIT, WEIGHTS = "c" * 40, b"weights" * 1000
ETAG = hashlib.sha256(WEIGHTS).hexdigest()
LOAD = """
    from huggingface_hub import hf_hub_download
    assert open(hf_hub_download("org/model", "config.json")).read() == "{}"
    path = hf_hub_download("org/model", "model.bin", token="secret")
    assert open(path, "rb").read() == b"weights" * 1000
    list(losses())
"""


@pytest.fixture
def hub(new_mock, tmp_path_factory, monkeypatch):
    hub, files = new_mock(), new_mock()
    commit, moved = {"X-Repo-Commit": COMMIT}, "/api/resolve-cache/config.json"
    linked = {"X-Linked-Etag": f'"{ETAG}"', "X-Linked-Size": len(WEIGHTS)}
    hub.pages = {
        "/org/model/resolve/main/config.json": (307, {"Location": moved}, b""),
        moved: (200, {**commit, "ETag": '"small"'}, b"{}"),
        "/org/model/resolve/main/model.bin": (302, {**commit, **linked, "Location": f"{files.url}/b?sig=1"}, b""),
    }  # fmt: skip
    files.pages = {"/b?sig=1": (200, {}, WEIGHTS)}
    hub.files, hub.cache = files, tmp_path_factory.mktemp("hub")
    hub.blob = hub.cache / "models--org--model/blobs" / ETAG
    for name, value in (("HF_ENDPOINT", hub.url), ("HF_HUB_CACHE", hub.cache), ("no_proxy", "*")):
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("home")))
    return hub


def test_a_model_is_read_once_and_stays_in_the_cache(traced, hub):
    from huggingface_hub import try_to_load_from_cache

    assert not traced(LOAD).findings
    assert {method for method, _, _ in hub.heard} == {"GET", "HEAD"}
    assert ("HEAD", "/org/model/resolve/main/model.bin", "Bearer secret") in hub.heard
    assert hub.files.heard == [("GET", "/b?sig=1", None)]
    with open(try_to_load_from_cache("org/model", "model.bin", cache_dir=hub.cache), "rb") as file:
        assert file.read() == WEIGHTS
    hub.shutdown(), hub.server_close()
    assert not traced(LOAD).findings  # As on a train.


def test_what_a_script_writes_never_gets_into_the_cache(traced, hub):
    overwrite = "\n    dist.barrier(); open(path, 'wb').write(b'stand-ins'); list(losses())"
    checkpoint = "\n    torch.save(1, os.environ['HF_HUB_CACHE'] + '/best.pt')"
    script = LOAD.replace("\n    list(losses())", checkpoint + overwrite)
    assert not traced(script).findings
    assert not hub.blob.exists() and not list(hub.cache.rglob("*.bin")) + list(
        hub.cache.glob("*.pt")
    )
    assert not traced(LOAD).findings and not traced(script).findings
    assert hub.blob.read_bytes() == WEIGHTS


def test_an_upload_is_stopped(traced, hub):
    upload = (
        r"write to the Hugging Face hub \(POST /api/repos/create\) at .*(?s:.*)push_to_hub=False"
    )
    with pytest.raises(StoppedByFence, match=upload):
        traced("import huggingface_hub; huggingface_hub.create_repo('org/new', token='secret')")
    assert {method for method, _, _ in hub.heard} <= {"GET", "HEAD"}
