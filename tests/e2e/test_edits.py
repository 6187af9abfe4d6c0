"""Soundtracks, video-to-video and masks, from files. ``parity/test_samplers.py`` checks their arithmetic."""

import numpy as np
import pytest
import torch
from PIL import Image

import h3q
from h3q.option_types import INTERVALS
from h3q.pipeline import denoise
from support.clips import audio_packets, frames_of, moving_bar, samples_of, write_clip
from support.media_files import tone, write_audio
from support.runs import count_calls, same_latents, stop_after

SIZE = {"width": 64, "height": 32, "steps": 2}


@pytest.fixture(scope="module")
def pipeline(model_folder):
    return h3q.Pipeline(model_folder, progress=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A clip of 30 frames, a mask of its right half, a ramp of greys, and two seconds of sound."""
    folder = tmp_path_factory.mktemp("sources")
    write_clip(folder / "a.mkv", 30)
    Image.fromarray(np.pad(np.full((32, 32), 255, np.uint8), ((0, 0), (32, 0)))).save(folder / "right.png")
    Image.linear_gradient("L").rotate(90).resize((64, 32)).save(folder / "ramp.png")
    write_audio(folder / "song.wav", [(0, tone(2, 17000, 44100))], rate=44100)
    return folder


@pytest.fixture(scope="module")
def source_latents(pipeline, folder):
    """The clip's own latents, from a run that repaints only its very end."""
    return pipeline.generate("A fox.", folder / "kept.wav", init_video=folder / "a.mkv", audio_mask="1.24:", steps=1)


@pytest.mark.parametrize("options", [{"video_frames": 39}, {"video_frames": 39, "window": 22, "overlap": 5}])
def test_a_soundtrack_is_locked_and_written_sample_for_sample(pipeline, folder, tmp_path, monkeypatch, options):
    labels = count_calls(monkeypatch, denoise, "row_timesteps")
    clip = pipeline.generate("A fox.", tmp_path / "a.mkv", soundtrack=folder / "song.wav", **SIZE, **options)
    samples, rate = samples_of(clip.path)
    assert rate == 44100  # 17 kHz wouldn't survive H3's own rate
    assert np.array_equal(samples, tone(2, 17000, 44100)[: round(39 / 24 * 44100)])
    assert all(video_mask is None and not audio_mask.any() for _, _, video_mask, audio_mask in labels)
    other = pipeline.generate("A hen.", tmp_path / "b.wav", soundtrack=folder / "song.wav", **SIZE, video_frames=39)
    assert torch.equal(clip.latents.audio, other.latents.audio)


def test_after_a_short_soundtrack_the_sound_is_generated(pipeline, tmp_path, caplog):
    song = write_audio(tmp_path / "song.wav", [(0, tone(0.5, 440))])
    one, other = pipeline.generate("A fox.", tmp_path / "a.wav", soundtrack=song, seed=[1, 2], video_frames=22, **SIZE)
    assert (one.latents.audio == other.latents.audio).all(dim=(0, 1)).tolist() == [True] * 20 + [False] * 17
    samples, rate = samples_of(one.path)
    assert np.array_equal(samples[: int(0.48 * rate)], tone(0.48, 440))
    assert samples[rate // 2 :].any()
    assert "ends at 0.50 s of 0.92" in caplog.text


def test_a_video_sets_the_size_and_the_exact_length(pipeline, model_folder, folder, tmp_path):
    clip = pipeline.generate("A fox.", tmp_path / "a.mkv", init_video=folder / "a.mkv", steps=2, keep_latents=True)
    decoded = h3q.decode(tmp_path / "a.latents.safetensors", tmp_path / "b.wav", model=model_folder, progress=False)
    assert np.array_equal(samples_of(decoded)[0], samples_of(clip.path)[0])
    with pytest.raises(h3q.H3QError, match="runs on past the end of its clip"):
        pipeline.check("A fox.", "c.mkv", continue_from=tmp_path / "a.latents.safetensors")
    assert frames_of(clip.path).shape == (30, 32, 64, 3)
    assert len(samples_of(clip.path)[0]) == 30 * 32000 // 24
    assert clip.request.schedule()[0].sigmas.video == pytest.approx(12 / 13)


@pytest.mark.slow
def test_less_strength_stays_closer_to_the_video(pipeline, folder, source_latents, tmp_path):
    def distance(strength):
        options = {"init_video": folder / "a.mkv", "strength": strength, "steps": 2, "force": True}
        clip = pipeline.generate("A fox.", tmp_path / "a.wav", **options)
        return (clip.latents.video - source_latents.latents.video).norm()

    assert distance(0.01) < 0.5 * distance(0.5)


@pytest.mark.parametrize("options", [{}, {"window": 22, "overlap": 5}, {"attention": "vsa"}, {"sampler": "lcm"}])
def test_a_mask_keeps_the_rest_and_all_the_sound(pipeline, folder, source_latents, tmp_path, options):
    masked = {"init_video": folder / "a.mkv", "mask": folder / "right.png", "steps": 2}
    clip = pipeline.generate("A fox.", tmp_path / "a.wav", **masked, **options)
    is_kept = clip.latents.video == source_latents.latents.video
    assert is_kept[..., :2].all()
    assert not is_kept[..., 2:].any()
    assert np.array_equal(samples_of(clip.path)[0], tone(30 / 24, 440))


def test_only_sound_that_is_kept_whole_is_copied(pipeline, folder, tmp_path):
    clip = write_clip(tmp_path / "in.mkv", 7)

    def is_copied(**options):
        masked = {"init_video": clip, "mask": folder / "right.png", "steps": 1, "force": True}
        return audio_packets(pipeline.generate("A fox.", tmp_path / "a.mkv", **masked | options).path) == packets

    packets = audio_packets(clip)
    assert is_copied()
    assert not is_copied(video_frames=5)
    assert not is_copied(audio_mask="0:0.1")


def test_an_audio_mask_keeps_every_pixel_and_the_rest_of_the_sound(pipeline, folder, tmp_path):
    pipeline.generate("A fox.", tmp_path / "%02d.png", init_video=folder / "a.mkv", audio_mask="0.5:1", steps=1)
    assert np.array_equal([Image.open(path) for path in sorted(tmp_path.glob("*.png"))], moving_bar(30))
    samples, rate = samples_of(tmp_path / "audio.wav")
    changed = np.flatnonzero(samples != tone(30 / 24, 440)) / rate
    assert 0.48 <= changed[0] < 0.5
    assert 1 < changed[-1] <= 1.02


def test_saved_latents_can_be_repainted_and_a_changed_mask_is_noticed(pipeline, folder, tmp_path):
    first = pipeline.generate("A fox.", tmp_path / "a.wav", video_frames=22, keep_latents=True, **SIZE)
    options = {"init_video": tmp_path / "a.latents.safetensors", "mask": folder / "ramp.png", "steps": 2}
    whole = pipeline.generate("A hen.", tmp_path / "b.wav", **options)
    assert torch.equal(whole.latents.audio, first.latents.audio)

    stop_after(1, pipeline.stream("A hen.", tmp_path / "c.wav", **options))
    with pytest.raises(h3q.H3QError, match="another source"):
        pipeline.generate("A hen.", tmp_path / "c.wav", resume=True, **options | {"mask": folder / "right.png"})
    assert same_latents(pipeline.generate("A hen.", tmp_path / "c.wav", resume=True, **options), whole)


def test_a_few_step_model_keeps_its_own_steps_within_the_strength(model_folder, omniref, folder):
    pipeline = h3q.Pipeline(model_folder, diffusion_model=omniref, progress=False)
    whole = pipeline.check("A fox.", "a.mp4").request.schedule()
    half = pipeline.check("A fox.", "a.mp4", init_video=folder / "a.mkv", strength=0.5).request.schedule()
    assert [(step.sigmas, step.position) for step in half] == [(step.sigmas, step.position) for step in whole[4:]]


def test_intervals_are_seconds():
    assert INTERVALS.check("audio_mask", ["1.5:3", ":.5", (4, 5)]) == ((1.5, 3), (0, 0.5), (4, 5))
    for bad in ("3:1", "2", "-1:2", "a:b", "1:2:3", [(1, float("nan"))]):
        with pytest.raises(h3q.H3QError, match="audio mask"):
            INTERVALS.check("audio_mask", bad)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--mask right.png", "--mask --init-video"),
        ("--audio-mask 0:1", "--audio-mask --init-video"),
        ("--strength 0.5", "--strength --init-video"),
        ("--init-video a.mkv --strength 0.5 --sigmas 0.5,0", "--strength --sigmas"),
        ("--init-video a.mkv --audio-mask 0:1 --soundtrack song.wav", "--soundtrack --audio-mask"),
        ("--init-video a.mkv --audio-mask 2:3", "--audio-mask --init-video"),
        ("--init-video a.mkv --seconds 5", "--seconds --init-video"),
        ("--init-video a.mkv --end-img right.png", "--end-img --init-video"),
        ("--init-video right.png", "right.png --init-img"),
        ("--init-video song.wav", "song.wav"),
        ("--soundtrack right.png", "right.png"),
    ],
)
def test_what_cannot_work_is_refused_by_name(cli, model_folder, folder, tmp_path, monkeypatch, arguments, named):
    monkeypatch.chdir(folder)
    status, _, err = cli("generate", "-p", "x", "--model", model_folder, "-o", tmp_path / "a.mp4", *arguments.split())
    assert status == 1
    assert all(name in err.splitlines()[-1] for name in named.split())
    assert not list(tmp_path.iterdir())
