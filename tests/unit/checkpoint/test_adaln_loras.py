"""Published time curves, and LoRAs that were trained on another form of AdaLN than the model's."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_url
from safetensors.torch import load_file

import h3q
from h3q.checkpoint.apply_loras import adapt
from h3q.checkpoint.io.container import read_file
from h3q.checkpoint.lora import read_loras
from h3q.checkpoint.published import COMFY_REPO, COMFY_REVISION
from h3q.checkpoint.published_curves import match_published_curve
from h3q.checkpoint.source import open_checkpoint
from h3q.checkpoint.synthetic import random_checkpoint
from support.adapters import (
    KINDS,
    SIGNS,
    adapter_for,
    merged_tensors,
    modulation,
    pruned,
    save,
    small_model,
    with_published_curve,
)
from support.convrot import int8_weight, rotated
from support.files import marker
from support.measures import error

ADALN = "blocks.0.adaln_proj.linear"
VERSION_1 = {"h3q": json.dumps({"version": 1, "qkv_order": "native", "kept": []})}
VERSION_1_SIGNS = [-1, -1, -1, 1, 1, 1, -1, -1]


def record(pruned_by_h3q):
    return {"h3q": json.dumps({"version": 2, "qkv_order": "native", "kept": [], "pruned_by_h3q": pruned_by_h3q})}


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    other = small_model()
    return {None: other} | {variant: with_published_curve(other, variant) for variant in SIGNS}


@pytest.fixture
def write(tmp_path):
    return lambda tensors, name, metadata=None: save(tensors, tmp_path / f"{name}.safetensors", metadata)


def effect_error(before, after, trained_before, trained_after):
    """How far an adapter's effect on the modulation, and on its course over time, is from the trained effect."""
    effect = modulation(after) - modulation(before)
    trained = modulation(trained_after) - modulation(trained_before)
    return max(error(effect, trained), error(effect - effect.mean(0), trained - trained.mean(0)))


@pytest.mark.parametrize("variant", ["fl2va", "ref2va", None])
def test_published_curves_are_recognised_in_any_form(models, write, variant):
    full = models[variant]
    table = pruned(full, [1] * 8)["adaln_t_table"]
    forms = [
        full,
        {"adaln_t_table": table},
        {"adaln_t_table": table[::8].bfloat16()},
        {"adaln_t_table": table[:, :4]},
        {"adaln_t_table": table @ torch.linalg.qr(torch.randn(8, 8)).Q + 1},
        pruned(full, [-1] * 16, rows=1001),
    ]
    for index, tensors in enumerate(forms):
        assert match_published_curve(read_file(write(tensors, index)).tensors) == variant, index


def test_a_quantized_time_embedder_is_decoded(models, write):
    layer = "time_embedder.proj_in"
    codes, scale = int8_weight(models["ref2va"][f"{layer}.weight"], 16)
    quantized = {f"{layer}.weight": codes, f"{layer}.weight_scale": scale}
    quantized[f"{layer}.comfy_quant"] = marker(format="int8_tensorwise", convrot=True, convrot_groupsize=16)
    decoded = rotated(codes * scale, 16).float()
    model = with_published_curve(models[None] | {f"{layer}.weight": decoded / 30}, "ref2va")
    assert match_published_curve(read_file(write(model | quantized, "a")).tensors) == "ref2va"


@pytest.mark.parametrize("table", [torch.zeros(9, 8), torch.full((9, 8), torch.nan), torch.ones(8), torch.ones(0, 8)])
def test_a_useless_table_matches_nothing(write, table):
    assert match_published_curve(read_file(write({"adaln_t_table": table}, "a")).tensors) is None


@pytest.mark.parametrize("variant", ["fl2va", "ref2va", None])
def test_prune_writes_the_published_signs(models, write, tmp_path, variant):
    source = write(models[variant], "full")
    path = h3q.quantize(source, tmp_path / "pruned.safetensors", prune=True, device="cpu", progress=False)
    assert load_file(path)["adaln_t_table"][0].sign().tolist() == SIGNS[variant or "fl2va"]


@pytest.mark.parametrize("kind", ["lora", "diff", "dora rows"])
@pytest.mark.parametrize(
    ("variant", "signs", "metadata", "outcome"),
    [
        ("ref2va", SIGNS["ref2va"], {}, "silent"),
        ("ref2va", SIGNS["fl2va"], record(True), "corrects"),
        ("fl2va", VERSION_1_SIGNS, VERSION_1, "corrects"),
        (None, [-1] * 8, VERSION_1, "corrects"),
        ("fl2va", [-1] * 8, VERSION_1, "as it is"),  # a publisher's table that 0.1.0 only quantized
        ("fl2va", VERSION_1_SIGNS, record(False), "as it is"),
        ("fl2va", VERSION_1_SIGNS, {}, "as it is"),
    ],
)
def test_a_narrow_lora_on_other_signs(models, write, caplog, variant, signs, metadata, outcome, kind):
    model = pruned(models[variant], signs)
    model["final_layer.adaln_proj.linear.weight"] = model["final_layer.adaln_proj.linear.weight"].half()
    trained_on = model if outcome == "as it is" else pruned(models[variant], SIGNS[variant or "fl2va"])
    adapter, trained = adapter_for(trained_on, [ADALN], KINDS[kind])
    result = merged_tensors(write(model, "model", metadata), write(adapter, "lora"))
    assert effect_error(model, result, trained_on, trained) < 1e-4
    assert caplog.text == "" if outcome == "silent" else outcome in caplog.text


@pytest.mark.parametrize("kind", ["lora", "diff"])
@pytest.mark.parametrize(("trained_width", "width"), [(8, None), (4, None), (4, 8), (8, 16), (64, 8), (64, None)])
def test_a_lora_of_another_narrow_width(models, write, trained_width, width, kind):
    full = models["ref2va"]
    trained_on = pruned(full, SIGNS["ref2va"][:trained_width])
    if trained_width == 64:
        trained_on = pruned(full, [1, 1, -1, -1, -1, -1, 1, 1])
        for name in ("adaln_t_table", f"{ADALN}.weight"):
            trained_on[name] = torch.nn.functional.pad(trained_on[name], (0, 56))
    adapter, trained = adapter_for(trained_on, [ADALN], KINDS[kind])
    model = pruned(full, [-1] * width) if width else full
    result = merged_tensors(write(model, "model"), write(adapter, "lora"))
    assert effect_error(model, result, trained_on, trained) < 1e-3


@pytest.mark.parametrize("kind", ["lora", "lokr whole", "diff"])
def test_a_full_width_adapter_on_a_pruned_model(models, write, kind):
    full = models["fl2va"]
    model = pruned(full, [-1] * 8)
    adapter, trained = adapter_for(full, [ADALN], KINDS[kind])
    result = merged_tensors(write(model, "model"), write(adapter, "lora"), unpruned=write(full, "full"))
    assert effect_error(model, result, full, trained) < 1e-4


def test_a_time_embedder_patch_moves_the_table_if_it_can(models, write):
    full = models["fl2va"]
    model = pruned(full, SIGNS["fl2va"])
    name = "time_embedder.proj_in.bias"
    change = 0.05 * torch.randn_like(full[name])
    paths = write(model, "model"), write({"time_embedder.linear_1.diff_b": change}, "lora")
    result = merged_tensors(*paths, unpruned=write(full, "full"))
    assert effect_error(model, result, full, full | {name: full[name] + change}) < 1e-3
    off_curve = write({"time_embedder.linear_2.diff_b": torch.randn(24)}, "off")
    with pytest.raises(h3q.H3QError, match=r"off the curve.*unpruned model"):
        merged_tensors(paths[0], off_curve, unpruned=write(full, "full"))


def test_what_cannot_be_mapped_is_refused(models, write):
    model = write(pruned(models["fl2va"], SIGNS["fl2va"]), "model")
    full = write(models["fl2va"], "full")
    lora = write(adapter_for(models["fl2va"], [ADALN])[0], "lora")
    with pytest.raises(h3q.H3QError, match="is not the unpruned model"):
        merged_tensors(model, lora, unpruned=write(models["ref2va"], "other"))
    with pytest.raises(h3q.H3QError, match="rescales or replaces"):
        merged_tensors(model, write(adapter_for(models["fl2va"], [ADALN], KINDS["dora rows"])[0], "dora"))
    with pytest.raises(h3q.H3QError, match="on 13 inputs"):
        merged_tensors(model, write({f"{ADALN}.diff": torch.ones(1152, 13)}, "odd"), unpruned=full)


def test_a_model_that_is_not_downloaded_yet_can_be_planned(models, write):
    architecture = open_checkpoint(write(pruned(models["fl2va"], SIGNS["fl2va"]), "model")).architecture
    stand_in = random_checkpoint(architecture)
    loras = read_loras([write(adapter_for(models["fl2va"], [ADALN])[0], "lora")], stand_in)
    assert adapt(stand_in, loras)[1][ADALN].factors().down.shape == (4, 8)


# Fetching the time embedder


class RangeHandler(BaseHTTPRequestHandler):
    """Like the hub, it redirects a file's address to another that serves ranges."""

    def do_GET(self):
        hub = self.server
        if self.path != "/blob":
            hub.paths.append(self.path)
            return self.answer(302, b"", {"Location": "/blob"})
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = hub.data[start : last + 1]
        if hub.fault == "stalls":
            return time.sleep(0.3)
        if hub.fault == "ignores ranges":
            return self.answer(200, hub.data[:1000], {})
        hub.sent += len(body)
        body = body[:-1] if hub.fault == "short" and len(body) == 96 else body
        self.answer(206, body, {"Content-Range": f"bytes {start}-{last}/{len(hub.data)}"})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(models, write, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), RangeHandler)
    server.data = write(models["ref2va"], "published").read_bytes()
    server.paths, server.sent, server.fault = [], 0, None
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    assert hf_hub_url("owner/name", "file").startswith(endpoint)
    create_connection = socket.create_connection

    def connect_only_to_the_mock(address, *args, **kwargs):
        if address != server.server_address:
            pytest.fail(f"tried to reach {address}")
        return create_connection(address, *args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", connect_only_to_the_mock)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def pruned_and_lora(models, write):
    model = pruned(models["ref2va"], SIGNS["ref2va"])
    adapter, trained = adapter_for(models["ref2va"], [ADALN])
    return write(model, "model"), write(adapter, "lora"), trained


def test_the_time_embedder_is_fetched_once(models, hub, pruned_and_lora, caplog, monkeypatch):
    model, lora, trained = pruned_and_lora
    result = merged_tensors(model, lora)
    assert effect_error(load_file(model), result, models["ref2va"], trained) < 1e-4
    address = f"/{COMFY_REPO}/resolve/{COMFY_REVISION}/diffusion_models/minimax_h3_ref2va_bf16.safetensors"
    assert set(hub.paths) == {address}
    assert hub.sent < len(hub.data) / 20
    assert "fetching the time embedder" in caplog.text

    hub.paths.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(merged_tensors(model, lora)[f"{ADALN}.bias"], result[f"{ADALN}.bias"])
    assert not hub.paths


@pytest.mark.parametrize("fault", ["offline", "ignores ranges", "short", "stalls", "too large", "junk"])
def test_a_failed_fetch_names_the_remedy_and_keeps_nothing(hub, pruned_and_lora, monkeypatch, fault):
    hub.fault = fault
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    if fault == "stalls":
        monkeypatch.setattr("h3q.checkpoint.lora.time_embedder._SILENCE_SECONDS", 0.1)
    if fault == "too large":
        monkeypatch.setattr("h3q.checkpoint.lora.time_embedder.MAX_BYTES", 1000)
    if fault == "junk":
        hub.data = b"<html>" * 100
    with pytest.raises(h3q.H3QError, match=r"can't be fetched.*--unpruned"):
        merged_tensors(*pruned_and_lora[:2])
    assert bool(hub.paths) == (fault != "offline")
    assert not [path for path in Path(constants.HF_ASSETS_CACHE).rglob("*") if path.is_file()]


def test_nothing_is_fetched_for_an_unknown_curve(models, hub, write):
    model = write(pruned(models[None], SIGNS["fl2va"]), "model")
    with pytest.raises(h3q.H3QError, match="--unpruned"):
        merged_tensors(model, write(adapter_for(models[None], [ADALN])[0], "lora"))
    assert not hub.paths
