"""``h3q upscale`` and ``--upscale``. Regenerate's own code can't be run, so its recipe is written out here."""

import numpy as np
import pytest
import torch

import h3q
from h3q.loading.upscaler import open_upscaler
from h3q.loading.vae import open_audio_vae
from h3q.models import video_encoder
from h3q.models.audio_vae import encode_audio
from h3q.models.dit.transformer import Transformer
from h3q.models.upscaler import upscale_latents
from h3q.pipeline import upscale as stage
from h3q.sampling.latents import audio_to_rows, video_to_rows
from support.clips import audio_packets, frames_of, samples_of, write_clip
from support.media_files import write_video
from support.runs import SMALL, count_calls, same_latents, steps_and_clip, stop_after, write_lora

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def small(pipeline, tmp_path_factory):
    return pipeline.generate("A fox.", tmp_path_factory.mktemp("small") / "a.mkv", keep_latents=True, **SMALL)


@pytest.fixture(scope="module")
def latents(small):
    return small.path.with_suffix(".latents.safetensors")


@pytest.fixture(scope="module")
def regenerate(tmp_path_factory):
    return write_lora(tmp_path_factory.mktemp("lora") / "open_h3_regenerate_2k_lora.safetensors")


def planned_sigmas(pipeline, clip, output, **options):
    first, *_ = pipeline.stream_upscale(clip, output, dry_run=True, **options)
    [line] = [note for note in first.notes if note.startswith("sigmas: ")]
    return [float(sigma) for sigma in line.removeprefix("sigmas: ").split(",")]


@pytest.mark.parametrize("has_lora", [False, True])
def test_the_recipe(pipeline, model_folder, small, latents, upscaler_file, regenerate, tmp_path, monkeypatch, has_lora):
    calls = count_calls(monkeypatch, Transformer, "predict")
    large = pipeline.upscale(latents, tmp_path / "b.mkv", seed=5, loras=[regenerate] if has_lora else [])
    sigmas = [0.909375, 6 / 7, 2 / 3] if has_lora else [0.6, 24 / 49, 6 / 19]

    enlarged = upscale_latents(open_upscaler(upscaler_file, CPU), small.latents.video, 64, 128, CPU)
    noise = torch.randn(enlarged.shape, generator=torch.Generator().manual_seed(5))
    torch.testing.assert_close(calls[0][1][0], video_to_rows((1 - sigmas[0]) * enlarged + sigmas[0] * noise))
    heard = small.latents.audio
    if has_lora:
        audio_vae = open_audio_vae(model_folder / "audio_vae", model_folder / "audio_vae")
        [heard] = encode_audio(audio_vae, [torch.zeros(2, 8 * 800)], CPU)
    for sigma, (_, _, audio, _, sequence, timesteps, position, *_) in zip(sigmas, calls, strict=True):
        labels = timesteps.values[timesteps.indices]
        assert labels[sequence.video_indices].unique().item() == pytest.approx(1 - sigma, abs=1e-6)
        assert labels[sequence.audio_indices].unique().item() == 1
        assert torch.equal(audio[0], audio_to_rows(heard))
        assert position.progress > 0.2  # so Sol-Attn is sparse from the start

    assert large.request.prompt == "A fox."
    assert frames_of(large.path).shape == (5, 64, 128, 3)
    assert np.array_equal(samples_of(large.path)[0], samples_of(small.path)[0])


@pytest.mark.parametrize(
    ("has_lora", "options", "sigmas"),
    [
        (True, {"strength": 0.7}, [0.7, 0.4941, 0]),
        (True, {"strength": 0.8}, [0.8, 0.6667, 0]),
        (False, {"strength": 0.8, "steps": 2}, [0.8, 12 / 19, 0]),
        (False, {"sigmas": [0.5, 0.2]}, [0.5, 0.2, 0]),
        (False, {"preset": "flex"}, [0.5714, 0.3333, 0]),
    ],
)
def test_schedules(pipeline, latents, regenerate, tmp_path, has_lora, options, sigmas):
    loras = [regenerate] if has_lora else []
    assert planned_sigmas(pipeline, latents, tmp_path / "b.mp4", loras=loras, **options) == pytest.approx(
        sigmas, abs=1e-4
    )


def test_a_video_keeps_its_shape_length_and_sound(pipeline, tmp_path):
    clip = write_clip(tmp_path / "a.mkv", 7, width=80, height=48)  # on the latents' grid, but not the tokens'
    with pytest.raises(h3q.H3QError, match="holds no prompt"):
        pipeline.upscale(clip, tmp_path / "b.mkv")
    large = pipeline.upscale(clip, tmp_path / "b.mkv", "A bar.", steps=1)
    assert frames_of(large.path).shape == (7, 96, 160, 3)
    assert audio_packets(large.path) == audio_packets(clip)
    with pytest.raises(h3q.H3QError, match="is from `h3q upscale`"):
        pipeline.generate(None, tmp_path / "c.mkv", from_clip=large.path)


@pytest.mark.slow
@pytest.mark.parametrize("has_lora", [False, True])
def test_one_run_gives_the_bits_of_two(pipeline, small, latents, regenerate, tmp_path, has_lora):
    loras = [regenerate] if has_lora else []
    in_two = pipeline.upscale(latents, tmp_path / "a.mkv", scale=1.5, loras=loras)
    options = SMALL | {"upscale": 1.5, "upscale_strength": None if has_lora else 0.6}
    steps, in_one = steps_and_clip(pipeline.stream("A fox.", tmp_path / "b.mkv", loras=loras, **options))
    assert steps == [1, 2, 3, 4, 5, 6]
    assert (in_one.request.width, in_one.request.height) == (96, 64)
    assert same_latents(in_one, in_two)
    assert same_latents(pipeline.generate(None, tmp_path / "c.mkv", from_clip=in_one.path, loras=loras), in_one)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mkv", "b.mkv", "c.mkv"]

    def check(**options):
        return pipeline.check(None, "d.mkv", from_clip=in_one.path, loras=loras, **options)

    assert check().first_pass.tokens == check(upscale=0).request.tokens < check().request.tokens
    assert (check().steps, check(upscale=0).steps) == (6, 3)
    assert same_latents(pipeline.generate(None, tmp_path / "e.wav", from_clip=in_one.path, loras=loras), small)


@pytest.mark.slow
def test_it_resumes_in_either_pass_of_a_long_clip(pipeline, model_folder, upscaler_file, tmp_path, monkeypatch):
    options = SMALL | {"video_frames": 39, "window": 22, "overlap": 5, "steps": 1, "upscale": 2, "width": 32}
    upscaled = count_calls(monkeypatch, stage, "upscale_latents")
    whole = h3q.generate(
        "A fox.",
        tmp_path / "a.mkv",
        model=model_folder,
        upscaler=upscaler_file,
        device="cpu",
        progress=False,
        **options,
    )
    assert [call[1].shape[2] for call in upscaled] == [7, 7]

    steps = count_calls(monkeypatch, Transformer, "predict")
    stop_after(1, pipeline.stream("A fox.", tmp_path / "b.mkv", **options))
    with pytest.raises(h3q.H3QError, match=r"b-pass1\.latents\.safetensors holds an earlier run"):
        pipeline.generate("A fox.", tmp_path / "b.mkv", **options)
    stop_after(2 + 4, pipeline.stream("A fox.", tmp_path / "b.mkv", resume=True, **options))
    with pytest.raises(h3q.H3QError, match="was made with another"):
        pipeline.generate("A fox.", tmp_path / "b.mkv", resume=True, **options | {"steps": 2})
    assert same_latents(pipeline.generate("A fox.", tmp_path / "b.mkv", resume=True, **options), whole)
    assert len(steps) == 2 + 6
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mkv", "b.mkv"]


def test_the_upscaler_is_found_in_comfyuis_folder(cli, model_folder, upscaler_file, latents, tmp_path):
    command = "upscale", latents, "-o", tmp_path / "b.mp4", "--model", model_folder, "--dry-run"
    assert "Give --upscaler" in cli(*command)[2]
    (folder := tmp_path / "latent_upscale_models").mkdir()
    (folder / "a_lora.safetensors").symlink_to(write_lora(tmp_path / "lora.safetensors"))
    (folder / "any_name.safetensors").symlink_to(upscaler_file)
    status, out, err = cli(*command, "--comfy-models", tmp_path, "-H", 96)
    assert status == 0, err
    assert "any_name.safetensors" in err
    assert "64x32 upscaled to 192x96" in err
    assert "upscaling" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 2, "width": 128}, "both by --scale and"),
        ({"scale": 5}, "from 1 to 4"),
        ({"width": 32}, "each 1 to 4 times"),
        ({"width": 320}, "each 1 to 4 times"),
        ({"strength": 0.5, "sigmas": [0.5]}, "both say where"),
        ({"mask": "a.png"}, "has no option mask"),
    ],
)
def test_refusals(pipeline, latents, tmp_path, options, message):
    with pytest.raises(h3q.H3QError, match=message):
        pipeline.upscale(latents, tmp_path / "b.mp4", **options)


def test_what_upscale_cannot_be_combined_with(pipeline, small, regenerate, tmp_path, caplog):
    (tmp_path / "shots.toml").write_text('[[shot]]\nprompt = "x"')
    for prompt, options, message in (
        (None, {"shots": tmp_path / "shots.toml"}, "can't be used with --shots"),
        ("x", {"continue_from": small.path}, "--continue keeps part"),
        ("x", {"init_video": small.path, "audio_mask": "0:0.1"}, "--audio-mask keeps part"),
    ):
        with pytest.raises(h3q.H3QError, match=message):
            pipeline.generate(prompt, tmp_path / "b.mp4", upscale=2, **options)
    pipeline.check("x", tmp_path / "b.mp4", loras=regenerate)
    assert "only refines" in caplog.text


def test_a_video_off_the_grid_keeps_its_edges_and_scales_by_four(pipeline, tmp_path, monkeypatch):
    frames = np.zeros((5, 40, 64, 3), np.uint8)
    frames[:, :3] = frames[:, -3:] = 255
    video = write_video(tmp_path / "a.mkv", frames, rate=24)
    plan = next(pipeline.stream_upscale(video, tmp_path / "b.mp4", prompt="A fox.", scale=4, dry_run=True))
    assert any("256x160" in note for note in plan.notes)

    seen = []
    encode = video_encoder.encode_videos

    def watching(vae, videos, *args):
        seen.extend(torch.cat(list(video)) for video in videos)
        return encode(vae, seen, *args)

    monkeypatch.setattr(video_encoder, "encode_videos", watching)
    pipeline.upscale(video, tmp_path / "b.mp4", prompt="A fox.", scale=1, steps=1)
    assert seen[0].shape == (5, 48, 64, 3)
    assert seen[0][:, [0, -1]].min() > 200


def test_a_drafts_latents_are_not_replaced_by_those_of_its_upscaling(pipeline, tmp_path):
    pipeline.generate("A fox.", tmp_path / "a.mp4", width=32, height=32, video_frames=5, steps=1, keep_latents=True)
    with pytest.raises(h3q.H3QError, match=r"holds the latents of .*a\.mp4"):
        pipeline.upscale(tmp_path / "a.mp4", tmp_path / "a.webm", force=True)
