"""The real client, against a small hub of our own and against one real model."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors import safe_open

import numbamm as nmm

from .writers import assert_holds, write_gguf, write_shards

REPO = "owner/model"
OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server, urlsplit(self.path).path
        if hub.fault == "stall":
            hub.finished.wait()
        if hub.fault in ("stall", "drop"):
            return None
        if hub.fault:
            return self.reply(hub.fault)
        if route.startswith(f"/api/models/{REPO}"):
            return self.describe(unquote(route.partition("/revision/")[2]) or "main")
        if route.startswith(f"/{REPO}/resolve/"):
            return self.serve(*map(unquote, route.split("/", 5)[4:]))
        return self.reply(401, X_Error_Code="RepoNotFound")

    do_HEAD = do_GET

    def describe(self, revision):
        if revision not in self.server.refs:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        commit = self.server.refs[revision]
        root = self.server.root / commit
        names = [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
        info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in names]}
        return self.reply(200, json.dumps(info).encode())

    def serve(self, revision, name):
        hub = self.server
        if hub.is_gated:
            return self.reply(401, X_Error_Code="GatedRepo")
        commit = hub.refs.get(revision, revision)
        body = (hub.root / commit / name).read_bytes()
        if self.command == "GET":
            hub.downloads.append(name)
            hub.after_download()
        return self.reply(200, body, X_Repo_Commit=commit, ETag=hashlib.sha256(body).hexdigest())

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """One repository, whose files are in `hub.files`, and an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.files, server.refs = tmp_path, tmp_path / OLD, {"main": OLD}
    server.fault, server.is_gated, server.finished = None, False, threading.Event()
    server.downloads, server.after_download = [], lambda: None
    server.files.mkdir()
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.chdir(tmp_path)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server
    server.finished.set()
    server.shutdown()
    server.server_close()
    thread.join()


def test_only_the_index_and_its_shards_are_downloaded_and_only_once(hub):
    _, arrays = write_shards(hub.files)
    needed = sorted(path.name for path in hub.files.iterdir())
    for name in "consolidated.safetensors", "pytorch_model.bin", "m.gguf":
        (hub.files / name).write_text(name)
    for _ in range(2):
        assert_holds(nmm.load(REPO), arrays)
    assert sorted(hub.downloads) == needed


def test_choosing_a_split_gguf_file(hub):
    arrays = {"a": np.ones(2), "b": np.ones(3)}
    (hub.files / "Q8_0").mkdir()
    write_gguf(hub.files / "Q8_0/m.gguf", arrays, split_max_tensors=1)
    write_gguf(hub.files / "m-Q4_0.gguf", {})
    with pytest.raises(ValueError, match=r"'Q8_0/m-00001-of-00002.gguf', 'm-Q4_0.gguf'$"):
        nmm.load(REPO)
    assert_holds(nmm.load(REPO, filename="*q8_0*"), arrays)
    assert hub.downloads == ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]


def test_a_missing_shard_is_named_before_any_is_downloaded(hub):
    index, _ = write_shards(hub.files)
    (hub.files / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        nmm.load(REPO)
    assert hub.downloads == [index.name]


def test_revision(hub):
    write_gguf(hub.files / "m.gguf", {"old": np.ones(1)})
    hub.refs["refs/pr/1"] = NEW
    _, arrays = write_shards(hub.root / NEW)
    assert list(nmm.load(REPO)) == ["old"]
    (hub.root / REPO).mkdir(parents=True)  # a revision always means the hub
    assert_holds(nmm.load(REPO, revision="refs/pr/1"), arrays)
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        nmm.load(REPO, revision="v9")


def test_a_push_during_the_download_does_not_mix_commits(hub):
    _, arrays = write_shards(hub.files)
    shutil.copytree(hub.files, hub.root / NEW)
    (hub.root / NEW / "model-00002-of-00002.safetensors").write_text("changed")
    hub.after_download = lambda: hub.refs.update(main=NEW)
    assert_holds(nmm.load(REPO), arrays)


@pytest.mark.parametrize("name", ["modles/llama", "owner/a--b"])
def test_neither_a_path_nor_a_model(hub, name):
    with pytest.raises(FileNotFoundError, match="not a file or folder, nor a model"):
        nmm.load(name)


def test_a_gated_model(hub):
    write_shards(hub.files)
    hub.is_gated = True
    with pytest.raises(PermissionError, match="gated"):
        nmm.load(REPO)


@pytest.mark.parametrize("fault", ["drop", "stall", 503, "offline"])
def test_without_the_hub_the_cache_is_used(hub, monkeypatch, caplog, fault):
    _, arrays = write_shards(hub.files)
    write_gguf(hub.files / "m.gguf", {})
    nmm.load(REPO)
    hub.fault = fault
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    monkeypatch.setattr("numbamm.io.hub._ANSWER_SECONDS", 0.05)
    assert_holds(nmm.load(REPO), arrays)
    assert ("using the cached copy" in caplog.text) == (fault != "offline")

    next((hub.root / "cache").rglob("model-00002-*")).unlink()
    for name, options in [
        (REPO, {}),
        (REPO, {"filename": "m.gguf"}),
        (REPO, {"revision": "v2"}),
        ("owner/other", {}),
    ]:
        with pytest.raises(ConnectionError, match="can't reach") as caught:
            nmm.load(name, **options)
        assert str(caught.value).isprintable()


@pytest.mark.download
def test_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tensors = nmm.load(name)
    except ConnectionError as error:
        pytest.skip(str(error))
    assert len(tensors) == 272
    weight = tensors["model.layers.29.mlp.down_proj.weight"]
    assert (weight.shape, weight.dtype) == ((576, 1536), ml_dtypes.bfloat16)
    path = hf_hub_download(name, "model.safetensors", local_files_only=True)
    with safe_open(path, "numpy") as file:
        assert tensors.metadata == file.metadata()
        for key, array in tensors.items():
            assert np.array_equal(array.view(np.uint16), file.get_tensor(key).view(np.uint16))
