"""Guides from files. ``parity/test_samplers.py`` checks their arithmetic against ComfyUI's."""

import numpy as np
import pytest
from PIL import Image

import h3q
from h3q.media.guides import load_guides
from h3q.models import text_encoder
from h3q.option_types import GUIDES, GuideFile
from h3q.pipeline import denoise
from support.media_files import quadrants, tone, write_audio, write_video
from support.runs import SMALL, count_calls, same_latents, stop_after

CANVAS = (64, 32)


@pytest.fixture
def image(tmp_path):
    Image.fromarray(quadrants().astype(np.uint8)).save(tmp_path / "pose.png")
    return tmp_path / "pose.png"


def load(frame, path, clip_frames=39):
    return load_guides((GuideFile(frame, path),), CANVAS, clip_frames)[0]


def test_a_frame_and_a_windows_path_are_told_apart():
    assert [(guide.frame, str(guide.path)) for guide in GUIDES.check("guides", ["-1:C:\\a.png"])] == [(-1, "C:\\a.png")]
    assert GUIDES.check("guides", (3, "a.png")) == GUIDES.check("guides", "3:a.png")
    for bad in ("a.png", "1.5:a.png", "3:", [(1.5, "a.png")]):
        with pytest.raises(h3q.H3QError, match="guide"):
            GUIDES.check("guides", bad)


@pytest.mark.parametrize(("count", "used"), [(1, 1), (4, 1), (5, 5), (21, 5), (30, 22)])
def test_a_clip_is_cut_to_the_grid_and_cropped_at_its_centre(tmp_path, caplog, count, used):
    wide = np.pad(quadrants(), ((0, 0), (16, 16), (0, 0)))
    guide = load(2, write_video(tmp_path / "a.mkv", [wide] * count, rate=24, audio=[(0, tone(count / 24, 440))]))
    assert np.array_equal(guide.frames, [quadrants()] * used)
    assert guide.audio.shape == (2, round(used / 24 * 32000))
    assert "cropped by 50%" in caplog.text
    assert ("is cut to its first" in caplog.text) == (used < count)


def test_what_does_not_fit_is_refused(tmp_path, image):
    assert load(-1, image).start_frame == 38
    for frame in (39, -40):
        with pytest.raises(h3q.H3QError, match=r"pose\.png .* from -39 to 38"):
            load(frame, image)
    clip = write_video(tmp_path / "a.mkv", [quadrants()] * 22, rate=24)
    assert load(-22, clip).start_frame == 17
    with pytest.raises(h3q.H3QError, match="22 frames, which don't fit from frame 18"):
        load(18, clip)
    (tmp_path / "notes.txt").write_text("Not media.")
    for unreadable in ("absent.png", "notes.txt"):
        with pytest.raises(h3q.H3QError, match=unreadable):
            load(0, tmp_path / unreadable)


@pytest.mark.slow
def test_guides_reach_the_transformer_but_not_the_text_encoder(model_folder, tmp_path, monkeypatch, image):
    pipeline = h3q.Pipeline(model_folder, progress=False)
    plain = pipeline.generate("A fox.", tmp_path / "plain.wav", **SMALL)
    encodings = count_calls(monkeypatch, text_encoder, "encode_text")
    packings = count_calls(monkeypatch, denoise, "pack")
    sound = write_audio(tmp_path / "beep.wav", [(0, tone(1, 440))])
    options = SMALL | {"guides": [(-1, image), (2, sound)]}

    guided = pipeline.generate("A fox.", tmp_path / "a.wav", **options)
    assert not encodings
    assert not same_latents(guided, plain)
    pinned_image, pinned_sound = packings[0][1]
    assert (pinned_image.start_frame, pinned_image.video.shape) == (4, (1, 24, 1, 2, 4))
    assert (pinned_sound.start_frame, pinned_sound.audio.shape) == (2, (2, 32, 4))  # floor(8 - 2 * 5 / 3)

    stop_after(1, pipeline.stream("A fox.", tmp_path / "b.wav", **options))
    with pytest.raises(h3q.H3QError, match="another media"):
        pipeline.generate("A fox.", tmp_path / "b.wav", resume=True, **SMALL, guides=[(3, image), (2, sound)])
    assert same_latents(pipeline.generate("A fox.", tmp_path / "b.wav", resume=True, **options), guided)


def test_the_command_takes_guides_beside_a_reference_with_sparse_attention(cli, model_folder, tmp_path, image):
    command = ["generate", "-p", "A fox.", "--model", model_folder, "-W", 64, "-H", 32, "--video-frames", 5]
    command += ["--steps", 1, "-r", image, "--guide", f"-1:{image}", "--attention", "vsa", "-o", tmp_path / "a.wav"]
    status, _, err = cli(*command)
    assert status == 0, err
    assert "ref2va" in err
