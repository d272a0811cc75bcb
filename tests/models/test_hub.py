"""Models by name, against a mock of the hub on a loopback port."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.adapters import write_adapter

COMMIT, OLD_COMMIT = "c" * 40, "d" * 40
# The hub's client reads its address and cache folder once, on import.
OPEN_EACH = """
import sys
from hpu_runner.errors import ModelError
from hpu_runner.models.checkpoint import Checkpoint
for name in sys.argv[1:]:
    try:
        print(Checkpoint.open(*name.split("@")).info.architecture)
    except ModelError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        owner, name, *rest = path.removeprefix("/api/models")[1:].split("/")
        files, commit = self.server.models.get(f"{owner}/{name}"), COMMIT
        if {"v1", OLD_COMMIT} & {*rest}:
            files, commit = self.server.models["tiny/bert"], OLD_COMMIT
        if name == "gated":
            self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        elif name == "forbidden":
            self.reply(403, b"{}", {})
        elif "v9" in rest:
            self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif files is None:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            listing = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            self.reply(200, json.dumps(listing).encode(), {})
        else:
            data = files["/".join(rest[2:])]
            etag = hashlib.sha256(data).hexdigest()
            self.reply(200, data, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def hub(checkpoint):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests = []
    server.models = {
        f"tiny/{name}": files_in(checkpoint(name)) for name in ("llama3", "llama-biased", "bert")
    }
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def dead_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # and never listens
        yield reserved.getsockname()[1]


@pytest.fixture
def open_each(tmp_path):
    def run(port, *names, script=OPEN_EACH):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script, *names]
        return subprocess.check_output(command, env=inherited | settings, text=True).splitlines()

    return run


def test_an_adapter_is_fetched_once(hub, open_each, dead_port, checkpoint, tmp_path):
    files = files_in(write_adapter("few", checkpoint("llama"), tmp_path / "adapter"))
    hub.models["tiny/adapter"] = files | {"training_args.bin": b"never fetched"}
    script = "from hpu_runner.models.files.hub import *; print(find_adapter_folder('tiny/adapter'))"
    for port in (hub.server_port, dead_port):
        assert open_each(port, script=script) == [str(snapshot(tmp_path, "adapter"))]
    assert files_in(snapshot(tmp_path, "adapter")) == files


def snapshot(home, name):
    return home / "hub" / f"models--tiny--{name}" / "snapshots" / COMMIT


def test_only_what_is_needed_is_fetched_and_only_once(
    checkpoint, hub, open_each, dead_port, tmp_path
):
    hub.models["tiny/llama3"]["chat_template.jinja"] = b"{{ messages }}"
    hub.models["tiny/bert"]["config_sentence_transformers.json"] = b"{}"
    ernie = files_in(checkpoint("ernie4_5"))
    ernie["tokenizer.model"] = ernie.pop("tokenizer.json")  # fetched only in its place
    hub.models["tiny/ernie"] = ernie
    needed = {name: dict(files) for name, files in hub.models.items()}
    for files in hub.models.values():
        files |= dict.fromkeys(["pytorch_model.bin", "onnx/model.onnx", "modeling.py"], b"-")
    hub.models["tiny/llama3"]["tokenizer.model"] = b"-"
    architectures = ["LlamaForCausalLM", "LlamaForCausalLM", "BertModel", "Ernie4_5ForCausalLM"]

    assert open_each(hub.server_port, *hub.models) == architectures
    for name, files in needed.items():
        assert files_in(snapshot(tmp_path, name.removeprefix("tiny/"))) == files

    hub.requests.clear()
    assert open_each(hub.server_port, "tiny/llama3", "tiny/bert") == architectures[1:3]
    assert hub.requests == []
    assert open_each(dead_port, *hub.models) == architectures


def test_a_revision_is_fetched_and_cached_beside_main(hub, open_each, dead_port, checkpoint):
    names = ["tiny/llama3", "tiny/llama3@v1", f"tiny/llama3@{OLD_COMMIT}"]
    architectures = ["LlamaForCausalLM", "BertModel", "BertModel"]
    *opened, unknown, local = open_each(
        hub.server_port, *names, "tiny/llama3@v9", f"{checkpoint('llama')}@v1"
    )
    assert opened == open_each(dead_port, *names) == architectures
    assert "no such revision" in unknown and "is a folder" in local


def test_a_partly_cached_model_is_completed(hub, open_each, tmp_path):
    open_each(hub.server_port, "tiny/llama3", "tiny/bert")
    lost = [
        snapshot(tmp_path, "llama3") / "model-00002-of-00003.safetensors",
        snapshot(tmp_path, "bert") / "modules.json",
    ]
    for path in lost:
        path.unlink()
    open_each(hub.server_port, "tiny/llama3", "tiny/bert")
    assert all(path.exists() for path in lost)


def test_a_file_that_was_never_fetched_is_not_taken_for_absent(
    hub, open_each, checkpoint, dead_port, tmp_path, capfd
):
    hub.models["tiny/llama"] = files_in(checkpoint("llama"))
    open_each(hub.server_port, "tiny/llama")
    lost = snapshot(tmp_path, "llama") / "generation_config.json"
    lost.unlink()
    assert open_each(dead_port, "tiny/llama") == ["LlamaForCausalLM"]
    assert "runs without generation_config.json" in capfd.readouterr().err
    hub.requests.clear()
    open_each(hub.server_port, "tiny/llama")
    assert json.loads(lost.read_bytes()) == {"eos_token_id": [2, 3]}
    assert all(COMMIT in path for path in hub.requests)  # completed, and not updated


def test_a_cached_model_opens_though_the_hub_now_refuses_it(hub, open_each, tmp_path):
    open_each(hub.server_port, "tiny/llama3")
    (snapshot(tmp_path, "llama3") / "tokenizer_config.json").unlink()
    del hub.models["tiny/llama3"]
    assert open_each(hub.server_port, "tiny/llama3") == ["LlamaForCausalLM"]


def test_each_refusal_is_one_sentence_and_fetches_no_weights(hub, open_each):
    config = hub.models["tiny/llama3"]["config.json"]
    hub.models["tiny/pickled"] = {"config.json": config, "pytorch_model.bin": b"-"}
    hub.models["tiny/gguf"] = {"model.gguf": b"-"}
    hub.models["tiny/llama-biased"]["config.json"] = b'{"model_type": "gemma"}'
    words = {
        "tiny/absent": "neither a folder nor a model on the Hugging Face hub",
        "tiny/gated": "is gated",
        "tiny/forbidden": "answered 403; check the name",
        "tiny/pickled": "only pickled weights",
        "tiny/gguf": "has no config.json",
        "tiny/llama-biased": "'gemma' is not implemented",
    }
    for message, part in zip(open_each(hub.server_port, *words), words.values(), strict=True):
        assert part in message
    assert not [path for path in hub.requests if path.endswith((".bin", ".safetensors"))]


def test_an_unreachable_hub(open_each, dead_port):
    [message] = open_each(dead_port, "tiny/llama3")
    assert "'tiny/llama3' is not a folder or in the cache" in message
    assert "refused" in message
