"""Each kind of output, read back with PyAV and Pillow, and the preview."""

import json

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import h3q
from h3q.media.clip_formats import format_of
from h3q.media.comment import read_comment
from h3q.media.png_sequence import PngSequence
from h3q.media.track import Track
from h3q.media.write import write_audio, writing_video
from h3q.models import video_decoder
from support.runs import SMALL, count_calls, stop_after

COLOR = (200, 60, 30)
FRAMES = torch.tensor(COLOR, dtype=torch.uint8).expand(22, 32, 64, 3).contiguous()
TONE = 0.5 * torch.sin(2 * torch.pi * 440 * torch.arange(32000) / 32000)
LEFT_ONLY = Track(torch.stack((TONE, 0 * TONE))).during(0, len(FRAMES))
COMMENT = json.dumps({"prompt": "Un renard très roux. " * 100})


def read_audio(path):
    resampler = av.AudioResampler("fltp", "stereo", 32000)
    with av.open(path) as clip:
        frames = [out for frame in (*clip.decode(audio=0), None) for out in resampler.resample(frame)]
    return np.hstack([frame.to_ndarray() for frame in frames])


def codecs_of(path):
    with av.open(path) as clip:
        return [stream.codec_context.codec.canonical_name for stream in clip.streams]


def write(path):
    clip_format = format_of(path)
    if clip_format.video is None:
        write_audio(path, LEFT_ONLY, COMMENT, clip_format)
    else:
        with writing_video(path, 64, 32, LEFT_ONLY, COMMENT, clip_format) as write_chunk:
            write_chunk(FRAMES)
    return path


@pytest.mark.parametrize(
    ("suffix", "codecs"),
    [
        (".mp4", ["h264", "aac"]),
        (".mkv", ["h264", "flac"]),
        (".webm", ["vp9", "opus"]),
        (".MOV", ["prores", "pcm_s16le"]),
        (".wav", ["pcm_s16le"]),
        (".flac", ["flac"]),
    ],
)
def test_each_format_keeps_the_colours_the_audio_and_the_comment(tmp_path, suffix, codecs):
    path = write(tmp_path / f"a{suffix}")
    assert codecs_of(path) == codecs
    assert read_comment(path) == COMMENT
    assert write(tmp_path / f"b{suffix}").read_bytes() == path.read_bytes()

    audio = read_audio(path)[:, : LEFT_ONLY.samples.shape[1]]
    assert np.linalg.norm(audio - LEFT_ONLY.samples.numpy()) < 0.05 * LEFT_ONLY.samples.norm()
    if len(codecs) == 2:
        with av.open(path) as clip:
            frames = list(clip.decode(video=0))
        assert [round(24 * frame.time) for frame in frames] == list(range(22))
        assert frames[0].colorspace == 1  # BT.709
        pixels = frames[0].to_ndarray(format="rgb24", src_colorspace="ITU709")
        assert np.abs(pixels.astype(int) - COLOR).max() <= 3


@pytest.fixture(scope="module")
def pipeline(model_folder):
    return h3q.Pipeline(model_folder, progress=False)


def test_a_png_sequence_holds_the_decoders_own_pixels(pipeline, tmp_path, monkeypatch):
    chunks = []
    decode_video = video_decoder.decode_video

    def recorded(*args):
        for chunk in decode_video(*args):
            chunks.append(chunk)
            yield chunk

    monkeypatch.setattr(video_decoder, "decode_video", recorded)
    pipeline.generate("A fox.", tmp_path / "new" / "%03d.png", **SMALL)
    names = sorted(path.name for path in (tmp_path / "new").iterdir())
    assert names == ["001.png", "002.png", "003.png", "004.png", "005.png", "audio.wav"]
    saved = np.stack([Image.open(tmp_path / "new" / name) for name in names[:5]])
    assert np.array_equal(saved, torch.cat(chunks))
    assert read_audio(tmp_path / "new" / "audio.wav").shape == (2, round(5 / 24 * 32000))
    assert json.loads(read_comment(tmp_path / "new" / "001.png"))["prompt"] == "A fox."


def write_sequence(pattern, frames, **options):
    with PngSequence(pattern).writing(None, "", **options) as write_chunk:
        write_chunk(FRAMES[:frames])


def test_a_shorter_sequence_removes_only_h3qs_own_later_frames(tmp_path):
    write_sequence(tmp_path / "%d.png", 4, force=False)
    Image.new("RGB", (8, 8)).save(tmp_path / "5.png")
    write_sequence(tmp_path / "%d.png", 2, force=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.png", "2.png", "5.png"]


def test_a_sequence_appears_whole_or_not_at_all(tmp_path):
    (tmp_path / "3.png").write_text("mine")
    with pytest.raises(h3q.H3QError, match=r"3\.png already exists"):
        write_sequence(tmp_path / "%d.png", 4, force=False)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("3.png", "mine")]


def test_audio_alone_needs_no_video_decoding(pipeline, model_folder, tmp_path, monkeypatch):
    decodes = count_calls(monkeypatch, video_decoder, "decode_video")
    pipeline.generate("A fox.", tmp_path / "a.flac", keep_latents=True, **SMALL)
    assert not decodes
    h3q.decode(tmp_path / "a.latents.safetensors", tmp_path / "a.mov", model=model_folder, progress=False)
    assert np.abs(read_audio(tmp_path / "a.flac") - read_audio(tmp_path / "a.mov")).max() <= 2**-15


def test_crf_sets_the_quality_and_resume_notices_it(pipeline, tmp_path):
    usual = pipeline.generate("A fox.", tmp_path / "a.mkv", seed=[1, 2], **SMALL)[0].path
    assert pipeline.generate("A fox.", tmp_path / "a.mkv", seed=[1, 2], resume=True, **SMALL) == []
    with pytest.raises(h3q.H3QError, match="another crf"):
        pipeline.generate("A fox.", tmp_path / "a.mkv", seed=[1, 2], resume=True, crf=40, **SMALL)
    assert b"crf=14.0" in usual.read_bytes()  # x264 writes its settings into the stream
    assert b"crf=40.0" in pipeline.generate("A fox.", tmp_path / "b.mkv", crf=40, **SMALL).path.read_bytes()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.avi", {}, "one of .mp4, .mkv"),
        ("a.png", {}, "frames/%05d.png"),
        ("%d-%d.png", {}, "one place"),
        ("%d.png", {}, "7.png already exists"),
        ("%d.png", {"force": True, "init_img": "7.png"}, "one of the inputs"),
        ("a.mov", {"crf": 10}, "--crf is for .mp4, .mkv and .webm, but -o is"),
        ("a.mp4", {"crf": 60}, "from 0 to 51"),
        ("a.mp4", {"preview": "p.mp4"}, ".gif or .webp"),
        ("a.mp4", {"preview": "mine.gif"}, "mine.gif already exists"),
    ],
)
def test_a_bad_output_is_refused_before_any_work(tmp_path, monkeypatch, name, options, message):
    monkeypatch.chdir(tmp_path)
    for mine in ("7.png", "mine.gif"):
        Image.new("RGB", (64, 32)).save(mine)
    for dry_run in (False, True):
        with pytest.raises(h3q.H3QError, match=message):
            h3q.generate("A fox.", name, model="absent", dry_run=dry_run, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["7.png", "mine.gif"]


@pytest.mark.parametrize("name", ["p.gif", "p.webp"])
def test_the_preview_follows_the_steps_and_replaces_an_earlier_one(pipeline, tmp_path, name):
    options = SMALL | {"video_frames": 22, "preview": tmp_path / name}
    stop_after(1, pipeline.stream("A fox.", tmp_path / "a.mp4", **options))
    first = (tmp_path / name).read_bytes()
    *events, finished = pipeline.stream("A fox.", tmp_path / "a.mp4", resume=True, **options)
    last = [event.preview for event in events if isinstance(event, h3q.StepDone)][-1]
    assert (tmp_path / name).read_bytes() != first

    with Image.open(tmp_path / name) as animation:
        shown = np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(animation)])
    assert shown.shape == last.shape == (7, 2, 4, 3)
    if name == "p.gif":  # which is lossless for so few colours
        assert np.array_equal(shown, last)
    # The last step's estimate is the clip itself. Channel 9 is mostly brightness.
    brightness = finished.clip.latents.video[0, 9].flatten()
    assert np.corrcoef(brightness, last.float().mean(-1).flatten())[0, 1] > 0.7
