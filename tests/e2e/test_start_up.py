"""What a run imports, reads ahead of time and finds on disk. None of it may change a bit."""

import gc
import json
import os
import shutil
import subprocess
import sys
import threading
import weakref
from contextlib import closing
from itertools import islice

import pytest
import torch
from PIL import Image

import h3q
from h3q.loading import dit_loader
from h3q.loading.dit_loader import DitLoader
from h3q.models import text_encoder
from h3q.models.component import Component
from h3q.models.dit.adaln import StoredAdaLN
from h3q.pipeline import saved_results
from h3q.pipeline.machine import Machine
from h3q.pipeline.stage import StageRunner
from h3q.runtime import transfer
from h3q.runtime.background import ReadAhead
from support.media_files import write_media
from support.runs import SMALL, count_calls, same_latents, write_lora

QUICK = SMALL | {"steps": 1, "force": True, "progress": False}
SLOW_IMPORTS = {"diffusers", "transformers", "accelerate", "triton", "torchvision", "torch._dynamo", "sympy", "scipy"}

# Makes each dry run, then a real one as far as its first step, and prints all that has been imported.
PLAN_AND_START = """
import json, sys, h3q
*dry_runs, real = json.loads(sys.argv[1])
for options in dry_runs:
    h3q.generate("A fox.", "a.mp4", dry_run=True, device="cpu", **options)
events = h3q.Pipeline(real.pop("model"), device="cpu").stream("A fox.", "a.mp4", **real)
next(event for event in events if isinstance(event, h3q.StepDone))
events.close()
print(json.dumps(list(sys.modules)))
"""


@pytest.mark.slow
def test_no_large_library_is_imported_to_plan_or_to_reach_the_first_step(model_folder, int8_file, tmp_path):
    Image.new("RGB", (64, 32)).save(tmp_path / "a.png")
    write_media(tmp_path / "a.mkv")
    for name, source in {"text_encoders/a": "text_encoder", "vae/a": "vae", "vae/b": "audio_vae"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(next((model_folder / source).glob("*.safetensors")), tmp_path / f"{name}.safetensors")
    cached = tmp_path / "hub" / "models--some--h3" / "snapshots" / ("0" * 40)
    shutil.copytree(model_folder, cached)
    small = SMALL | {"model": str(model_folder)}
    runs = [
        small | {"ref_images": ["a.png"], "ref_videos": ["a.mkv"], "video_frames": 56},
        small | {"comfy_models": ".", "diffusion_model": str(int8_file), "init_img": "a.png"},
        small | {"model": "some/h3"},
        SMALL,  # the default download
        small,
    ]
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", PLAN_AND_START, json.dumps(runs)]
    run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert run.returncode == 0, run.stderr[-3000:]
    assert not SLOW_IMPORTS & set(json.loads(run.stdout))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("H3Q_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_repeated_prompt_reads_none_of_the_text_encoder(model_folder, cache, tmp_path, monkeypatch):
    first = h3q.generate("A secret fox.", tmp_path / "a.mp4", model=model_folder, **QUICK)
    reads = count_calls(monkeypatch, transfer, "read_into")
    monkeypatch.delattr(text_encoder, "encode_text")
    assert same_latents(h3q.generate("A secret fox.", tmp_path / "a.mp4", model=model_folder, **QUICK), first)
    assert not [name for stored, *_ in reads for name in stored if "language_model" in name]
    [entry] = (path for path in cache.rglob("*") if path.is_file())
    assert b"secret" not in entry.read_bytes()


@pytest.mark.slow
def test_a_prompt_is_encoded_again_after_any_change(model_folder, cache, tmp_path, monkeypatch):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    Image.new("RGB", (64, 32)).save(tmp_path / "a.png")
    encoded = count_calls(monkeypatch, text_encoder, "encode_text")

    def is_encoded(prompt="A fox.", built=None, **options):
        encoded.clear()
        pipeline = h3q.Pipeline(folder, **built or {})
        with closing(pipeline.stream(prompt, tmp_path / "a.mp4", **SMALL, **options)) as events:
            next(event for event in events if isinstance(event, h3q.StageDone))
        return bool(encoded)

    assert (is_encoded(), is_encoded(seed=9)) == (True, False)
    assert is_encoded("A hen.")
    assert is_encoded(init_img=tmp_path / "a.png")
    assert is_encoded(built={"dtype": torch.float32})
    assert is_encoded(built={"allow_zeros": True})
    for name in ("text_encoder/model.safetensors", "text_encoder/config.json", "tokenizer/tokenizer.json"):
        os.utime(folder / name, (1, 1))
        assert is_encoded(), name
    with monkeypatch.context() as patch:
        patch.setattr(saved_results, "_code_key", lambda: "another release")
        assert is_encoded()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert is_encoded()
    assert not is_encoded()


@pytest.mark.slow
def test_adaln_is_worked_out_once_for_each_model_and_timestep(model_folder, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(dit_loader, "RESIDENT_ADALN_BYTES", 0)
    passes = count_calls(monkeypatch, StoredAdaLN, "_project")

    def run(**options):
        passes.clear()
        return h3q.generate("A fox.", tmp_path / "a.mp4", model=model_folder, **QUICK | options), len(passes)

    first, first_passes = run()
    again, later_passes = run()
    assert (first_passes, later_passes, same_latents(first, again)) == (1, 0, True)
    lora = write_lora(tmp_path / "lora.safetensors")
    assert [run(loras=[(lora, strength)])[1] for strength in (1, 0.5, 1)] == [1, 1, 0]
    partly_known, _ = run(steps=2)
    monkeypatch.setenv("H3Q_CACHE", "off")
    assert same_latents(run(steps=2)[0], partly_known)


@pytest.fixture
def reading_ahead(monkeypatch):
    """Do on any device what is otherwise done only on a GPU."""
    monkeypatch.setattr(Machine, "reads_ahead", True)


@pytest.fixture(scope="module")
def files(model_folder, int8_file):
    return {"model": model_folder, "diffusion_model": int8_file}


@pytest.mark.slow
def test_reading_ahead_gives_the_same_clip_and_reads_each_block_once(files, tmp_path, monkeypatch, request):
    expected = h3q.generate("A fox.", tmp_path / "a.mp4", **files, **QUICK)
    request.getfixturevalue("reading_ahead")
    interval = sys.getswitchinterval()
    readers = []
    read_into = transfer.read_into

    def recorded(stored, memory):
        if "qkv_proj.weight" in stored:
            readers.append(threading.current_thread().name == "h3q background")
        read_into(stored, memory)

    monkeypatch.setattr(transfer, "read_into", recorded)
    clip = h3q.generate("A fox.", tmp_path / "b.mp4", **files, **QUICK)
    assert clip.path.read_bytes() == expected.path.read_bytes()
    assert readers == [
        True,
        True,
        False,
        True,
        True,
    ]  # two blocks, the refiner, and the decoder's two
    for thread in threading.enumerate():
        if thread.name == "h3q background":
            thread.join()
    assert sys.getswitchinterval() == interval


def test_nothing_is_read_ahead_that_the_plan_has_no_room_for(files, reading_ahead):
    def plan(**limits):
        return h3q.generate("A fox.", "a.mp4", dry_run=True, **files, **QUICK | {"width": 512, "height": 512}, **limits)

    roomy = plan()
    assert (roomy.reads_blocks_ahead, roomy.reads_decoder_ahead) == (True, True)
    planner_room = Machine.has_room
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Machine, "has_room", lambda machine, own: planner_room(machine, own + machine.available))
        tight = plan()
    assert (tight.reads_blocks_ahead, tight.reads_decoder_ahead) == (False, False)
    extra = [ahead.peak.vram - alone.peak.vram for ahead, alone in zip(roomy.stages, tight.stages, strict=True)]
    assert min(extra[:2]) > 0 == extra[2]


def test_smaller_parts_stay_loaded_only_while_the_plan_has_room(files, reading_ahead, tmp_path, monkeypatch):
    Image.new("RGB", (64, 32), "red").save(tmp_path / "a.png")
    pipeline = h3q.Pipeline(**files, progress=False)
    options = SMALL | {"steps": 1, "force": True, "init_img": tmp_path / "a.png"}
    pipeline.generate("A fox.", tmp_path / "a.mp4", **options)
    read = []
    read_part = Component._read_part

    def recorded(component, prefixes, *rest):
        read.extend(() if prefixes in component._on_device else prefixes)
        return read_part(component, prefixes, *rest)

    monkeypatch.setattr(Component, "_read_part", recorded)
    kept = pipeline.generate("A hen.", tmp_path / "a.mp4", **options)
    assert (kept.plan.keeps_parts, read) == (True, [])
    monkeypatch.setattr(Machine, "has_room", lambda machine, own: False)
    pipeline._engine.cache.prompts = saved_results.PromptCache(pipeline.device, 1)
    freed = pipeline.generate("A hen.", tmp_path / "b.mp4", **options)
    assert (freed.plan.keeps_parts, {"visual", "decoder", "dec_in_proj"} <= set(read)) == (False, True)
    assert freed.path.read_bytes() == kept.path.read_bytes()


def test_a_fault_while_reading_ahead_is_met_in_its_own_stage(files, reading_ahead, tmp_path, monkeypatch, caplog):
    faults = [h3q.H3QError("a hole"), torch.OutOfMemoryError()]
    read_blocks = DitLoader.read_blocks

    def failing(*args):
        if faults:
            raise faults.pop(0)
        return read_blocks(*args)

    monkeypatch.setattr(DitLoader, "read_blocks", failing)
    with pytest.raises(h3q.H3QError, match="a hole"):
        h3q.generate("A fox.", tmp_path / "a.mp4", **files, **QUICK)
    assert h3q.generate("A fox.", tmp_path / "a.mp4", **files, **QUICK).path.exists()
    assert "memory ran out in the loading stage" in caplog.text


def test_a_cancelled_read_stops_and_frees_its_layers_at_once():
    started = threading.Event()
    layers = []

    def endless(advance):
        layer = torch.ones(4)
        layers.append(weakref.ref(layer))
        while True:
            started.set()
            advance(1)

    read = ReadAhead(torch.device("cpu"), endless)
    started.wait()
    read.cancel()
    assert layers[0]() is None


def test_garbage_is_collected_only_after_a_stage_that_was_stopped(monkeypatch):
    for name in ("synchronize", "memory_reserved", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: 0)
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(None))

    def stage():
        return StageRunner(torch.device("cuda")).run("work", (event for event in "ab"))

    list(stage())  # which clears up after earlier tests
    collections.clear()
    list(stage())
    assert not collections
    with closing(stage()) as events:
        assert list(islice(events, 2))[1] == "a"
    list(stage())
    list(stage())
    assert len(collections) == 1


@pytest.mark.slow
def test_no_stage_leaves_a_tensor_for_the_garbage_collector(files, reading_ahead, device, tmp_path):
    """Collecting takes most of a second, so a run doesn't do it between its stages."""
    Image.new("RGB", (64, 32)).save(tmp_path / "a.png")
    loras = [write_lora(tmp_path / "lora.safetensors")]
    options = QUICK | {"offload_to_cpu": True, "init_img": tmp_path / "a.png", "loras": loras}
    h3q.generate("A fox.", tmp_path / "a.mp4", device=device, **files, **options)  # imports leave cycles of their own
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        h3q.generate("A fox.", tmp_path / "a.mp4", device=device, **files, **options)
        gc.collect()
        tensors = [each for each in gc.garbage if issubclass(type(each), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert [tuple(each.shape) for each in tensors if each.device == device and each.nbytes > 1024] == []


def test_a_long_clip_that_does_not_fit_is_told_the_window_that_would(model_folder):
    def plan(**options):
        return h3q.generate("x", "a.mp4", model=model_folder, dry_run=True, device="cpu", progress=False, **options)

    size = {"width": 1344, "height": 768, "seconds": 60, "attention": "exact", "cache": 0.1}
    with pytest.raises(h3q.H3QError, match="Allow") as refusal:
        plan(**size, max_vram=0.3)
    assert "--window" in str(refusal.value)
    assert " frames" not in str(refusal.value)
