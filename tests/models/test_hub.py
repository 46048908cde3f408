"""Downloads through the real hub client, from a mock hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

from gric_ray import InputError, StorageError
from gric_ray.models.checkpoints import fetch
from gric_ray.models.families.open_clip import OpenClip

MAIN, OTHER = "a" * 40, "b" * 40
CLIP = {"config.json": b'{"model_type": "clip"}'}
ONE_FILE = {"model.safetensors": b"whole"}
SHARDS = {"model-1.safetensors": b"first", "model-2.safetensors": b"second"}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()}
OPEN_CLIP = {"open_clip_model.safetensors": b"open"}
OPEN_CLIP_PYTORCH = {"open_clip_pytorch_model.safetensors": b"open, by its older name"}


class Hub(ThreadingHTTPServer):
    """Serves the repository some/model. `fault` may give a request's path an error status in place of its answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs, self.named = {MAIN: {}}, {"main": MAIN}, None
        self.fault, self.has_hashes, self.sent = lambda _: None, True, set()

    def answer(self, method, path):
        if status := self.fault(path):
            return status, {"X-Error-Code": "GatedRepo"} if status == 403 else {}, b""
        if "/some/model" not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        kind, _, rest = path.partition("/some/model")[2][1:].partition("/")
        if kind == "discussions":
            pull = {"title": "", "status": "open", "num": 7, "isPullRequest": True, "createdAt": "2024-01-01T00:00:00Z"}
            pulls = [pull | {"repo": {"name": "some/model", "type": "model"}}] * ("refs/pr/7" in self.refs)
            return 200, {}, {"count": len(pulls), "start": 0, "discussions": pulls}
        revision, _, name = rest.partition("/")
        commit = self.refs.get(unquote(revision or "main"), revision)
        if commit not in self.commits:
            return 404, {} if commit == self.named else {"X-Error-Code": "RevisionNotFound"}, b""
        if kind == "tree":
            return 200, {}, [self.entry(*file) for file in self.commits[commit].items()]
        if kind != "resolve":
            return 200, {}, {"id": "some/model", "sha": self.named or commit}
        data = self.commits[commit][name]
        self.sent |= {name} if method == "GET" else set()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data

    def entry(self, name, data):
        entry = {"type": "file", "path": name, "size": len(data), "oid": "0" * 40}
        large = {"size": len(data), "oid": hashlib.sha256(data).hexdigest(), "pointerSize": 1}
        return entry | ({"lfs": large} if self.has_hashes and name.endswith(".safetensors") else {})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.command, urlsplit(self.path).path)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in (*headers.items(), ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("GRIC_RAY_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        yield server
        server.shutdown()


def released_fingerprint(files):
    """The fingerprint of release 0.2.0, which downloaded and hashed every weight file."""
    hashes = (hashlib.sha256(files[name]).digest() for name in sorted(files) if name.endswith(".safetensors"))
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]


@pytest.mark.parametrize(
    ("loaded", "others"),
    [
        (ONE_FILE, CLIP | OPEN_CLIP | INDEX | SHARDS),
        (SHARDS, CLIP | INDEX | OPEN_CLIP | {"model.fp16.safetensors": b"half"}),
        (OPEN_CLIP, ONE_FILE | OPEN_CLIP_PYTORCH | {"config.json": b"{}"}),
        (OPEN_CLIP_PYTORCH, ONE_FILE | {"open_clip_config.json": b"{}"}),
        (OPEN_CLIP_PYTORCH, CLIP),
        (ONE_FILE | SHARDS, {"config.json": b'{"model_type": "clip", "transformers_weights": "model-1.safetensors"}'}),
    ],
)
def test_only_the_weights_that_are_loaded_are_fetched_and_the_fingerprint_stays(hub, tmp_path, loaded, others):
    hub.commits[MAIN] = loaded | others | {"pytorch_model.bin": b"a pickle"}
    checkpoint = fetch("some/model")
    assert {name for name in hub.sent if not name.endswith(".json")} == set(loaded)
    assert [path.name for path in checkpoint.weights] == sorted(loaded)
    assert OpenClip.can_load(checkpoint.folder) == (loaded in (OPEN_CLIP, OPEN_CLIP_PYTORCH))
    copied = fetch(str(shutil.copytree(checkpoint.folder, tmp_path / "copy")))
    assert checkpoint.fingerprint == copied.fingerprint == released_fingerprint(loaded | others)


@pytest.mark.parametrize("cause", ["the hub gives no hashes", "both were downloaded before"])
def test_two_copies_on_the_disk_are_the_same_model(hub, cause):
    hub.commits[MAIN], hub.has_hashes = CLIP | ONE_FILE | OPEN_CLIP, cause != "the hub gives no hashes"
    if hub.has_hashes:
        huggingface_hub.snapshot_download("some/model")
    checkpoint = fetch("some/model")
    assert (checkpoint.fingerprint, len(checkpoint.weights)) == (released_fingerprint(hub.commits[MAIN]), 1)


def test_a_downloaded_model_needs_neither_the_hub_nor_our_cache(hub, tmp_path):
    hub.commits[MAIN] = CLIP | ONE_FILE | OPEN_CLIP
    fingerprint, asked = fetch("some/model").fingerprint, []
    hub.fault = lambda path: asked.append(path) or 503
    assert (fetch("some/model", MAIN).fingerprint, asked) == (fingerprint, [])
    shutil.rmtree(tmp_path / "cache")
    assert fetch("some/model").fingerprint == fingerprint


@pytest.mark.parametrize(("status", "where"), [(503, "/"), (429, "/"), (500, "/tree/"), (502, "model-2")])
def test_an_outage_is_not_an_unknown_model_and_the_download_goes_on_after_it(hub, status, where):
    hub.commits[MAIN], hub.fault = CLIP | INDEX | SHARDS | OPEN_CLIP, lambda path: where in path and status
    with pytest.raises(StorageError, match=f"cannot download the model some/model .*{status}.*try again later"):
        fetch("some/model")
    hub.fault = lambda _: 503
    with pytest.raises(StorageError, match="try again later"):  # half of the shards are not a model
        fetch("some/model")
    hub.fault = lambda _: None
    assert fetch("some/model").fingerprint == released_fingerprint(hub.commits[MAIN])


def test_no_connection_offline_mode_and_a_full_disk_are_named(hub, monkeypatch):
    def full(*_, **__):
        raise RuntimeError("I/O error: No space left on device (os error 28)")

    hub.shutdown()
    hub.server_close()
    with pytest.raises(StorageError, match=r"cannot download the model some/model .*refused"):
        fetch("some/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StorageError, match="HF_HUB_OFFLINE"):
        fetch("some/model")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", full)
    with pytest.raises(StorageError, match="no space left to download some/model"):
        fetch("some/model")


def test_what_the_user_must_change_is_an_input_error(hub):
    for name, revision in (("no/such", None), ("not/a/name", None), ("some/model", "v9")):
        with pytest.raises(InputError, match=f"unknown model {name}"):
            fetch(name, revision)
    hub.commits[MAIN] = CLIP | {"pytorch_model.bin": b"a pickle"}
    with pytest.raises(InputError, match="pickled ones are not loaded"):
        fetch("some/model")
    hub.commits[OTHER] = ONE_FILE | {"config.json": b"{"}
    with pytest.raises(InputError, match=r"config\.json is not a JSON object"):
        fetch("some/model", OTHER)
    hub.fault = lambda _: 403
    with pytest.raises(InputError, match="is gated"):
        fetch("some/model", "v9")


def test_safetensors_are_taken_from_the_hubs_conversion(hub):
    hub.commits, hub.refs["refs/pr/7"] = {MAIN: CLIP, OTHER: CLIP | ONE_FILE}, OTHER
    assert fetch("some/model").revision == OTHER


def test_a_mirror_that_names_a_commit_it_lacks_gives_the_one_it_has(hub):
    hub.commits[MAIN], hub.named = CLIP | ONE_FILE, OTHER
    assert fetch("some/model").revision == MAIN
