"""Runs lose nothing: resuming, batches, running out of memory, and a stream that is unusable."""

import os
import signal
import subprocess
import sys
import time
import wave

import av
import pytest
import torch
from PIL import Image

import h3q
from h3q.loading.dit_loader import DitLoader
from h3q.models import text_encoder, video_decoder
from h3q.models.dit import transformer
from h3q.pipeline import fingerprints
from h3q.pipeline.plan import Keep
from support.files import edited
from support.runs import SMALL, comment_of, count_calls, same_latents, steps_and_clip, stop_after


@pytest.fixture(scope="module")
def pipeline(model_folder):
    return h3q.Pipeline(model_folder, progress=False)


@pytest.fixture
def generate(model_folder, tmp_path):
    def run(name, prompt="A fox.", **options):
        return h3q.generate(prompt, tmp_path / name, model=model_folder, **SMALL | options)

    return run


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def poisoned(folder, name, target):
    (source,) = folder.glob("*.safetensors")
    return edited(source, target, lambda tensors: tensors[name].fill_(torch.nan))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["euler", "res_multistep", "lcm"])
def test_resume_gives_the_same_bits(model_folder, generate, tmp_path, device, sampler):
    Image.new("RGB", (64, 32), "red").save(tmp_path / "first.png")
    options = SMALL | {"init_img": tmp_path / "first.png", "sampler": sampler, "steps": 4}
    pipeline = h3q.Pipeline(model_folder, device=device)
    stop_after(1, pipeline.stream("A fox.", tmp_path / "a.mp4", **options))
    stop_after(2, pipeline.stream("A fox.", tmp_path / "a.mp4", resume=True, **options))
    steps, clip = steps_and_clip(pipeline.stream("A fox.", tmp_path / "a.mp4", resume=True, **options))
    assert steps == [3, 4]
    assert same_latents(clip, generate("b.mp4", device=device, offload_to_cpu=True, **options))
    assert names_in(tmp_path) == ["a.mp4", "b.mp4", "first.png"]


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["euler", "res_multistep"])
def test_resume_with_the_step_cache_gives_the_same_bits(pipeline, tmp_path, sampler):
    options = SMALL | {"steps": 20, "cache": 0.1, "sampler": sampler}
    events = list(pipeline.stream("x", tmp_path / "whole.mp4", **options))
    cached = [event.step for event in events if isinstance(event, h3q.StepDone) and event.cached]
    assert 2 < len(cached) < 18
    stop_after(cached[-1], pipeline.stream("x", tmp_path / "a.mp4", **options))
    steps, clip = steps_and_clip(pipeline.stream("x", tmp_path / "a.mp4", resume=True, **options))
    assert 1 < steps[0] < cached[-1]
    assert same_latents(clip, events[-1].clip)


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"steps": 4}, {"sampler": "euler"}, {"audio_shift": 2}, {"attention": "int8"}], ids=str
)
def test_resume_refuses_a_changed_setting(pipeline, tmp_path, change):
    stop_after(1, pipeline.stream("A fox.", tmp_path / "a.mp4", **SMALL))
    with pytest.raises(h3q.H3QError, match="holds an earlier run"):
        pipeline.generate("A fox.", tmp_path / "a.mp4", **SMALL)
    with pytest.raises(h3q.H3QError, match=f"another {next(iter(change)).replace('_', ' ')}"):
        pipeline.generate("A fox.", tmp_path / "a.mp4", resume=True, **SMALL | change)


@pytest.mark.parametrize("large", [False, True])
def test_resume_refuses_weights_with_one_bit_changed(model_folder, int8_file, tmp_path, monkeypatch, large):
    """A large file is only sampled, so there its time tells. A small one is hashed whole, whatever its time."""
    if large:
        monkeypatch.setattr(fingerprints, "WHOLE_HASH_BYTES", 1000)
    path = edited(int8_file, tmp_path / "h3.safetensors")
    pipeline = h3q.Pipeline(model_folder, diffusion_model=path)
    stop_after(1, pipeline.stream("A fox.", tmp_path / "a.mp4", **SMALL))
    before = path.stat()
    data = bytearray(path.read_bytes())
    data[len(data) * 63 // 128 - 100] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (10**9 if large else 0)))
    with pytest.raises(h3q.H3QError, match="another model file time" if large else "another transformer"):
        pipeline.generate("A fox.", tmp_path / "a.mp4", resume=True, **SMALL)


def test_a_drawn_seed_is_shown_and_resumed(pipeline, tmp_path):
    events = pipeline.stream("A fox.", tmp_path / "a.mp4", seed=-1, **SMALL)
    (note,) = (note for note in next(events).notes if note.startswith("seed: "))
    stop_after(1, events)
    clip = pipeline.generate("A fox.", tmp_path / "a.mp4", seed=-1, resume=True, **SMALL)
    assert note == f"seed: {clip.request.seed}"
    assert same_latents(clip, pipeline.generate("A fox.", tmp_path / "b.mp4", seed=clip.request.seed, **SMALL))
    assert pipeline.generate("A fox.", tmp_path / "c.mp4", seed=-1, **SMALL).request.seed != clip.request.seed


@pytest.mark.slow
def test_a_batch_loads_once_and_writes_each_clip_before_the_next_begins(model_folder, generate, tmp_path, monkeypatch):
    alone = generate("alone.mp4", seed=2)
    encoded = count_calls(monkeypatch, text_encoder, "encode_text")
    loads = count_calls(monkeypatch, DitLoader, "transformer")
    pipeline = h3q.Pipeline(model_folder, keep_loaded=False)
    clips = []
    for event in pipeline.stream(["A hen.", "A fox."], tmp_path / "a.mp4", seed=[1, 2], **SMALL):
        if isinstance(event, h3q.StepDone):
            clips += [event.output] if event.step == 1 else []
            assert all(path.exists() for path in clips[:-1])
        last = event
    assert [path.stem for path in clips] == [f"a-prompt{i}-seed{seed}" for i in (1, 2) for seed in (1, 2)]
    assert same_latents(last.clip, alone)
    assert (len(encoded), len(loads), last.clip.plan.keep) == (2, 1, Keep.BETWEEN_CLIPS)


def test_a_resumed_batch_skips_only_the_clips_that_are_unchanged(pipeline, tmp_path):
    def generate(prompts, **options):
        return pipeline.generate(prompts, tmp_path / "a.mp4", **SMALL | {"steps": 1} | options)

    first, second = generate(["A fox.", "Rain."])
    second.path.unlink()
    generate(["A fox.", "Rain."], resume=True, dry_run=True)
    assert list(tmp_path.iterdir()) == [first.path]
    assert [clip.path for clip in generate(["A fox.", "Rain."], resume=True)] == [second.path]
    for dry_run in (False, True):
        with pytest.raises(h3q.H3QError, match=r"a-prompt1\.mp4 .* another prompt"):
            generate(["A dog.", "Rain."], resume=True, dry_run=dry_run)
    assert [clip.path for clip in generate(["A dog.", "Rain."], resume=True, force=True)] == [first.path]
    assert comment_of(first.path)["prompt"] == "A dog."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(text_encoder, "encode_text", 1), (transformer, "run_block_", 6), (video_decoder, "run_block_", 2)],
    ids=["text encoder", "denoising", "decoding"],
)
def test_out_of_memory_goes_on_leaner_with_the_same_bits(
    model_folder, generate, tmp_path, monkeypatch, caplog, device, owner, name, call
):
    expected = generate("expected.mp4", device=device)
    calls = []
    real = getattr(owner, name)

    def fails_once(*args):
        calls.append(None)
        if len(calls) == call:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*args)

    monkeypatch.setattr(owner, name, fails_once)
    events = list(h3q.Pipeline(model_folder, device=device).stream("A fox.", tmp_path / "a.mp4", **SMALL))
    first, second = (event.plan for event in events if isinstance(event, h3q.Planned))
    assert second.largest_stage.peak.vram < first.largest_stage.peak.vram
    steps, clip = steps_and_clip(events)
    assert steps == [1, 2, 3]
    assert clip.path.read_bytes() == expected.path.read_bytes()
    assert "memory ran out" in caplog.text


@pytest.mark.slow
def test_out_of_memory_for_good_gets_one_line_and_keeps_the_latents(generate, tmp_path, monkeypatch):
    def fails(*args):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(video_decoder, "run_block_", fails)
    with pytest.raises(h3q.H3QError, match="ran out of memory in the decoding stage"):
        generate("a.mp4")
    assert names_in(tmp_path) == ["a.latents.safetensors"]


@pytest.mark.slow
def test_unusable_video_still_saves_the_audio_and_the_latents(cli, generate, model_folder, tmp_path):
    bad = poisoned(model_folder / "vae", "decoder.proj_out.bias", tmp_path / "bad.sft")
    (tmp_path / "a.wav").write_text("someone else's")
    with pytest.raises(h3q.H3QError, match=r"bad\.sft gave NaN.* saved as .*a-2\.wav"):
        generate("a.mp4", vae=bad)
    assert names_in(tmp_path) == ["a-2.wav", "a.latents.safetensors", "a.wav", "bad.sft"]
    with wave.open(str(tmp_path / "a-2.wav")) as audio:
        assert (audio.getnchannels(), audio.getnframes()) == (2, round(5 / 24 * 32000))
    assert cli("decode", tmp_path / "a.latents.safetensors", "--model", model_folder, "-o", tmp_path / "a.mp4")[0] == 0
    assert (tmp_path / "a.mp4").read_bytes() == generate("b.mp4").path.read_bytes()
    assert comment_of(tmp_path / "a.mp4").items() >= {"prompt": "A fox.", "seed": 42, "steps": 3}.items()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["the VAE", "the last step"])
def test_unusable_audio_still_saves_the_video(generate, model_folder, int8_file, tmp_path, source):
    if source == "the VAE":
        bad = {"audio_vae": poisoned(model_folder / "audio_vae", "dec_in_proj.bias", tmp_path / "bad.sft")}
        good = {}
    else:
        path = edited(int8_file, tmp_path / "bad.sft", lambda t: t["final_layer.audio_out.bias"].fill_(torch.nan))
        bad = {"diffusion_model": path}
        good = {"diffusion_model": int8_file}
    with pytest.raises(h3q.H3QError, match=r"NaN.* saved without audio as .*a\.mp4"):
        generate("a.mp4", steps=1, **bad)
    assert (tmp_path / "a.latents.safetensors").exists()
    with av.open(tmp_path / "a.mp4") as saved, av.open(generate("b.mp4", steps=1, **good).path) as whole:
        assert not saved.streams.audio
        frames = [[frame.to_ndarray().tobytes() for frame in clip.decode(video=0)] for clip in (saved, whole)]
    assert (len(frames[0]), frames[0]) == (5, frames[1])


def test_an_output_never_replaces_an_input_or_a_strangers_file(pipeline, tmp_path):
    Image.new("RGB", (64, 32)).save(tmp_path / "a.mp4", "PNG")
    (tmp_path / "b.latents.safetensors").write_text("ComfyUI's")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(h3q.H3QError, match="one of the inputs"):
        pipeline.generate("x", tmp_path / "a.mp4", init_img=tmp_path / "a.mp4", force=True, **SMALL)
    with pytest.raises(h3q.H3QError, match="not from h3q"):
        pipeline.generate("x", tmp_path / "b.mp4", force=True, **SMALL)
    with pytest.raises(h3q.H3QError, match="--force"):
        pipeline.generate("x", tmp_path / "a.mp4", **SMALL)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_second_run_to_one_name_is_refused_before_any_work(pipeline, generate, tmp_path):
    events = pipeline.stream("A fox.", tmp_path / "a.mp4", **SMALL)
    next(events)
    with pytest.raises(h3q.H3QError, match="another run is making"):
        generate("a.mp4", force=True)
    events.close()
    assert generate("a.mp4").path.exists()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_closing_the_terminal_leaves_no_partial_file(model_folder, tmp_path):
    command = [sys.executable, "-m", "h3q", "generate", "-p", "x", "--model", model_folder, "-W", "64", "-H", "64"]
    command += ["--steps", "1", "--seconds", "10"]
    default_hangup = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=default_hangup) as process:
        while process.poll() is None and not any(tmp_path.glob("*mp4*partial")):
            time.sleep(0.005)
        process.send_signal(signal.SIGHUP)
    assert any(tmp_path.glob("out.*"))
    assert not any(tmp_path.glob("*partial"))
