"""from_pretrained without weights, against a hub of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import meshtrace

pytestmark = pytest.mark.stacks

LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
SMALL = LLAMA_70B | {"num_hidden_layers": 0, "tie_word_embeddings": True}
EMBEDDING = 128256 * 8192 * 2
HEADER = (
    json.dumps(
        {
            "model.embed_tokens.weight": {
                "dtype": "BF16",
                "shape": [128256, 8192],
                "data_offsets": [0, EMBEDDING],
            },
            "model.norm.weight": {
                "dtype": "BF16",
                "shape": [8192],
                "data_offsets": [EMBEDDING, EMBEDDING + 16384],
            },
        }
    )
    .encode()
    .ljust(512)
)
#: The start of each file, and its size.
FILES = {
    **{f"{name}/config.json": (json.dumps(SMALL).encode(), None) for name in ("safe", "pickled")},
    "safe/model.safetensors": (len(HEADER).to_bytes(8, "little") + HEADER, 520 + EMBEDDING + 16384),
    "pickled/pytorch_model.bin": (b"PK", EMBEDDING),
}
LOAD = """
    import resource
    from transformers import AutoModelForCausalLM
    model, info = AutoModelForCausalLM.from_pretrained({name!r}, output_loading_info=True)
    assert not info["missing_keys"] and model.dtype is torch.bfloat16
    assert model.num_parameters() // 10**9 == {billions}
    dist.all_reduce(model.cuda().lm_head.weight.detach())
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 3 << 20
"""


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        repository, _, file = self.path.removeprefix("/org/").partition("/resolve/")
        start, size = FILES.get(f"{repository}/{file.partition('/')[2]}", (None, 0))
        error = {"gated": "GatedRepo", "missing": "RepoNotFound"}.get(repository, "EntryNotFound")
        self.send_response(200 if start else 403 if repository == "gated" else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header(
            *("ETag", hashlib.sha1(start).hexdigest()) if start else ("X-Error-Code", error)
        )
        self.send_header("Content-Length", size or len(start or ""))
        self.end_headers()
        return start

    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Range"]))
        self.wfile.write(self.do_HEAD() or b"")


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.cache = [], tmp_path_factory.mktemp("home")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(server.cache))
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_folder_with_only_a_config(traced, tmp_path):
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").write_text(json.dumps(LLAMA_70B))
    trace = traced(LOAD.format(name="llama", billions=70), "")
    assert not trace.errors, str(trace)


@pytest.mark.parametrize("name", ["safe", "pickled"])
def test_no_weights_are_downloaded_or_left_in_the_cache(traced, hub, name):
    trace = traced(LOAD.format(name=f"org/{name}", billions=1), "")
    assert not trace.errors, str(trace)
    ranges = [part for path, part in hub.asked if path.endswith((".safetensors", ".bin"))]
    assert ranges == (["bytes=0-7", "bytes=0-519"] if name == "safe" else [])
    kept = [
        each for each in hub.cache.glob("hub/*/*/**/*") if each.is_file() and each.stat().st_size
    ]
    assert any(each.name == "config.json" for each in kept)
    assert max(each.stat().st_size for each in kept) < 1000


@pytest.mark.parametrize(
    ("name", "said"), [("gated", "is gated"), ("missing", "is not on the hub")]
)
def test_a_model_that_the_hub_does_not_give_out(traced, hub, name, said):
    with pytest.raises(
        meshtrace.UsageError, match=f"loads org/{name} at .*, which {said}.*config.json"
    ):
        traced(LOAD.format(name=f"org/{name}", billions=1), "")


def test_transformers_wants_weights_without_the_patch(traced, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    trace = traced(
        LOAD.format(name=".", billions=1), "", env={"MESHTRACE_SKIP_PATCHES": "no-weights"}
    )
    assert "no file named model.safetensors" in trace.errors[0].message
