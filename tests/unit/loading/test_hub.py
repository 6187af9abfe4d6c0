"""Fetching from a hub, against a small one served on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

COMMIT = "a" * 40


@pytest.fixture
def hub(model_folder, tmp_path, monkeypatch):
    """Serves the miniature as owner/h3, with the text encoder's unused tensors in a shard of their own."""
    repo = shutil.copytree(model_folder, tmp_path / "repo")
    tensors = load_file(model_folder / "text_encoder" / "model.safetensors")
    (repo / "text_encoder" / "model.safetensors").unlink()
    shards = {
        name: f"{'tail' if 'layers.50.' in name or 'lm_head' in name else 'head'}.safetensors" for name in tensors
    }
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, repo / "text_encoder" / shard)
    (repo / "text_encoder" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    files = {path.relative_to(repo).as_posix(): path.read_bytes() for path in repo.rglob("*") if path.is_file()}
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            body = files[name] if name else json.dumps({"id": "owner/h3", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(200 if "owner/h3" in self.path else 404)
            headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT, "Content-Length": len(body)}
            for header in (headers | ({} if "owner/h3" in self.path else {"X-Error-Code": "RepoNotFound"})).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                fetched.append(name)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield fetched
        server.shutdown()


def generate(cli, tmp_path, *arguments):
    small = "-W", 32, "-H", 32, "--video-frames", 5, "--steps", 1
    return cli("generate", "-p", "x", "-o", tmp_path / "a.mp4", "--force", *small, *arguments)


def test_only_the_needed_files_are_fetched_and_the_cache_works_offline(cli, hub, int8_file, tmp_path, monkeypatch):
    status, _, err = generate(cli, tmp_path, "--model", "owner/h3", "--diffusion-model", int8_file)
    assert status == 0, err
    assert "MB from owner/h3: text_encoder" in err
    assert {name for name in hub if name.endswith(".safetensors")} == {
        "text_encoder/head.safetensors",
        "vae/diffusion_pytorch_model.safetensors",
        "audio_vae/diffusion_pytorch_model.safetensors",
    }
    (encoder,) = (tmp_path / "cache").glob("*/snapshots/*/text_encoder")
    assert "text encoder" in cli("inspect", encoder)[1]
    assert cli("validate", encoder)[0] == 0
    hub.clear()
    assert generate(cli, tmp_path, "--model", "owner/h3")[0] == 0
    assert {name.partition("/")[0] for name in hub if name} == {"transformer"}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    status, _, err = generate(cli, tmp_path, "--model", "owner/h3")
    assert (status, "from the cache" in err) == (0, True)


def test_an_unknown_repository_gets_one_line(cli, hub, tmp_path):
    status, _, err = generate(cli, tmp_path, "--model", "owner/other")
    assert (status, "not a folder or a repository" in err.splitlines()[-1]) == (1, True)


def test_a_local_folder_never_asks_the_hub(cli, hub, tmp_path):
    assert generate(cli, tmp_path, "--model", tmp_path / "repo")[0] == 0
    shutil.rmtree(tmp_path / "repo" / "vae")
    assert generate(cli, tmp_path, "--model", tmp_path / "repo")[0] == 1
    assert not hub
