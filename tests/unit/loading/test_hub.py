"""The default download and hub ids, against a mock hub on loopback."""

import hashlib
import json
import shutil
import time
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from h3q.checkpoint import published
from h3q.checkpoint.io.container import build_header
from h3q.checkpoint.kinds import AUDIO, TEXT, TRANSFORMER, VIDEO
from h3q.checkpoint.published import COMFY_REPO, COMFY_REVISION, OFFICIAL_REPO, OFFICIAL_REVISION
from h3q.config import AdapterConfig, ModelConfig
from h3q.errors import H3QError
from h3q.loading import hub as hub_module
from h3q.loading.hub_cache import snapshot_folder
from h3q.loading.paths import EVERYTHING, TOKENIZER, download_components, locate_components
from h3q.pipeline.model_cache import ModelCache
from support.mock_hub import files_in, serving_hub

REPO, OLD, NEW = "owner/h3", "a" * 40, "b" * 40
CPU = torch.device("cpu")
DEFAULT_FILES = ("FL2VA_INT8", "REF2VA_INT8", "TEXT_ENCODER_NVFP4", "VIDEO_VAE_FP16", "AUDIO_VAE_FP32")


@pytest.fixture(scope="module")
def miniature(model_folder, tmp_path_factory):
    """The miniature's files, with the text encoder's vision tower and its unused tensors in shards of their own."""

    def shard_of(name):
        if "layers.50." in name or "lm_head" in name:
            return "unused.safetensors"
        return "vision.safetensors" if "visual" in name else "language.safetensors"

    repo = shutil.copytree(model_folder, tmp_path_factory.mktemp("hub") / "repo")
    tensors = load_file(model_folder / "text_encoder" / "model.safetensors")
    (repo / "text_encoder" / "model.safetensors").unlink()
    shards = {name: shard_of(name) for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, repo / "text_encoder" / shard)
    (repo / "text_encoder" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return files_in(repo)


@pytest.fixture
def hub(miniature, tmp_path, monkeypatch):
    with serving_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.publish(REPO, OLD, miniature)
        yield hub


@pytest.fixture
def small_defaults(hub, monkeypatch):
    """Serves a few bytes under each default file's name, and pins those."""
    files = {}
    for constant in DEFAULT_FILES:
        file = getattr(published, constant)
        files[file.path] = data = constant.encode() * 100
        monkeypatch.setattr(published, constant, replace(file, size=len(data), sha256=hashlib.sha256(data).hexdigest()))
    hub.publish(COMFY_REPO, COMFY_REVISION, files)
    hub.publish(COMFY_REPO, NEW, dict.fromkeys(files, b"a later upload"))
    hub.publish(OFFICIAL_REPO, OFFICIAL_REVISION, {name: name.encode() for name in published.TOKENIZER_FILES})
    return files


def locate(task="t2va", **options):
    return locate_components(ModelConfig(**options), EVERYTHING, task)


def download(task="t2va", **options):
    return download_components(ModelConfig(**options), EVERYTHING, task, lambda done, total: None)


def fetched_weights(hub):
    return {name for name in hub.fetched() if name.endswith(".safetensors")}


def new_process(monkeypatch):
    monkeypatch.setattr(hub_module, "_repositories", {})


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_the_default_is_planned_without_the_network_on_stand_ins_of_the_published_formats(hub):
    found = locate("fl2va")
    assert sum(found.downloads.values()) - found.downloads[TOKENIZER] == 42_470_585_471
    assert any("42.5 GB from Comfy-Org/MiniMax-H3" in note for note in found.notes)
    components = ModelCache(ModelConfig(), CPU).open(found, "fl2va", AdapterConfig())
    assert not hub.requests

    header, _ = build_header(components.base.tensors, {})
    published_header = "8232b3c428e54591c286b5eee3eaba840f03d2cd2cb359ec09dd2558974ddc74"
    assert hashlib.sha256(header).hexdigest() == published_header
    formats = [fmt.name for fmt in components.text_encoder.inventory.quantized.values()]
    assert formats.count("nvfp4") == 350


def test_the_default_takes_the_pinned_files_for_the_task_then_needs_no_network(hub, small_defaults):
    found = download()
    assert found.paths == locate().paths
    assert found.paths[TRANSFORMER].read_bytes() == small_defaults[published.FL2VA_INT8.path]
    assert hub.fetched() == (small_defaults.keys() - {published.REF2VA_INT8.path}) | published.TOKENIZER_FILES.keys()
    hub.requests.clear()
    assert (download().downloads, download("fl2va").notes, hub.requests) == ({}, [], [])
    assert locate("ref2va").downloads == {TRANSFORMER: published.REF2VA_INT8.size}


def test_default_files_that_another_commit_left_in_the_cache_are_used(hub, small_defaults):
    file = published.TEXT_ENCODER_NVFP4
    hub.publish(COMFY_REPO, OLD, small_defaults)
    huggingface_hub.hf_hub_download(COMFY_REPO, file.path, revision=OLD)
    huggingface_hub.hf_hub_download(COMFY_REPO, published.VIDEO_VAE_FP16.path, revision=NEW)
    found = locate()
    assert found.paths[TEXT].read_bytes() == small_defaults[file.path]
    assert found.downloads.keys() == {TRANSFORMER, VIDEO, AUDIO, TOKENIZER}


def test_complete_components_of_minimax_in_the_cache_take_the_default_files_place(hub, miniature):
    hub.publish(OFFICIAL_REPO, OLD, miniature)
    for name in miniature:
        if not name.startswith("transformer_ref/") and "vision" not in name and "unused" not in name:
            huggingface_hub.hf_hub_download(OFFICIAL_REPO, name, revision=OLD)
    hub.requests.clear()
    found = locate()
    assert (found.downloads, hub.requests) == ({}, [])
    assert found.paths[VIDEO] == found.settings[VIDEO] == snapshot_folder(OFFICIAL_REPO, OLD) / "vae"
    assert locate("ref2va").downloads.keys() == {TRANSFORMER, TEXT}
    assert locate(model=COMFY_REPO).downloads.keys() == {TRANSFORMER, TEXT, VIDEO, AUDIO}


def test_offline_the_default_can_be_planned_but_not_fetched(hub, monkeypatch):
    go_offline(monkeypatch)
    assert locate().downloads
    with pytest.raises(H3QError, match="HF_HUB_OFFLINE"):
        download()
    assert not hub.requests


def test_a_hub_id_gives_only_what_the_request_needs(hub, int8_file):
    found = locate(model=REPO, diffusion_model=int8_file)
    assert not fetched_weights(hub)
    assert found.downloads.keys() == {TEXT, VIDEO, AUDIO, TOKENIZER}
    download(model=REPO, diffusion_model=int8_file)
    assert fetched_weights(hub) == {
        "text_encoder/language.safetensors",
        "vae/diffusion_pytorch_model.safetensors",
        "audio_vae/diffusion_pytorch_model.safetensors",
    }
    hub.sent.clear()
    download("ref2va", model=REPO)
    assert fetched_weights(hub) == {
        "text_encoder/vision.safetensors",
        "transformer_ref/diffusion_pytorch_model.safetensors",
    }


def test_a_hub_id_is_planned_at_the_sizes_in_its_configs(hub):
    config = ModelConfig(REPO)
    planned = ModelCache(config, CPU).open(locate(model=REPO), "t2va", AdapterConfig())
    real = ModelCache(config, CPU).open(download(model=REPO), "t2va", AdapterConfig())
    assert not planned.base.files
    assert planned.base.architecture == real.base.architecture
    assert planned.video_vae.tensors.keys() == real.video_vae.tensors.keys()


def test_a_hub_id_stays_at_one_commit(hub, miniature):
    planned = locate(model=REPO)
    hub.publish(REPO, NEW, dict.fromkeys(miniature, b"a later upload"))
    assert download(model=REPO).paths == planned.paths
    hub.requests.clear()
    assert (locate(model=REPO).paths, hub.requests) == (planned.paths, [])


def test_a_new_commit_costs_only_what_changed_and_a_dry_run_keeps_the_cache_usable(hub, miniature, monkeypatch):
    before = download(model=REPO)
    hub.publish(REPO, NEW, miniature | {"vae/diffusion_pytorch_model.safetensors": b"changed"})
    new_process(monkeypatch)
    assert locate(model=REPO).downloads == {VIDEO: len(b"changed")}
    new_process(monkeypatch)
    go_offline(monkeypatch)
    offline = locate(model=REPO)
    assert offline.paths == before.paths
    assert "from the cache" in offline.notes[0]


def test_a_stalled_hub_is_given_up_once(hub, monkeypatch):
    before = download(model=REPO)
    new_process(monkeypatch)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.stall = True
    hub.requests.clear()
    start = time.monotonic()
    assert locate(model=REPO).paths == locate(model=REPO).paths == before.paths
    assert time.monotonic() - start < 20
    assert len(hub.requests) == 1


def test_a_repository_in_minimax_layout_gives_the_folder_for_the_task(hub):
    names = ["transformer/model.safetensors", "text_encoder/model.safetensors", "tokenizer/vocab.json"]
    names += ["video_vae/config.json", "video_vae/source/model.safetensors", "audio_vae/model.safetensors"]
    files = {f"{folder}/{name}": f"{folder}/{name}".encode() for folder in ("FL2VA", "Ref2VA") for name in names}
    hub.publish("owner/original", OLD, files)
    download("ref2va", model="owner/original")
    assert hub.fetched() == {"Ref2VA/transformer/model.safetensors", *(f"FL2VA/{name}" for name in names[1:])}


def test_an_unknown_repository_gets_one_line(hub):
    with pytest.raises(H3QError, match="not a folder or a repository"):
        locate(model="owner/other")


def test_a_local_folder_never_asks_the_hub(hub, model_folder, tmp_path):
    local = shutil.copytree(model_folder, tmp_path / "local")
    assert not download(model=local).downloads
    shutil.rmtree(local / "vae")
    with pytest.raises(H3QError, match="has no vae folder"):
        download(model=local)
    assert not hub.requests


@pytest.mark.slow
def test_a_clip_is_made_from_a_hub_id_and_again_offline(cli, hub, tmp_path, monkeypatch):
    small = "-W", 32, "-H", 32, "--video-frames", 5, "--steps", 1
    command = "generate", "-p", "x", "-o", tmp_path / "a.mp4", "--force", "--model", REPO, *small
    status, _, err = cli(*command)
    assert status == 0, err
    encoder = snapshot_folder(REPO, OLD) / "text_encoder"
    assert "text encoder" in cli("inspect", encoder)[1]
    assert cli("validate", encoder)[0] == 0
    new_process(monkeypatch)
    go_offline(monkeypatch)
    status, _, err = cli(*command)
    assert (status, "from the cache" in err) == (0, True)
