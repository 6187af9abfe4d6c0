"""Fitting keyframes and references to a clip, and which ones a request may have."""

import numpy as np
import pytest
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import h3q
from h3q.config import MediaConfig
from h3q.media import resize
from h3q.media.conditions import load_media
from support.media_files import write_media


def load(width=None, height=None, frames=124, ref_size="match", **files):
    return load_media(MediaConfig(**files), width, height, frames, ref_size)


def write_image(path, width, height):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)).save(path)
    return path


@given(st.integers(1, 4000), st.floats(0.25, 4))
def test_the_canvas_is_diffusers(height, ratio):
    assert (
        resize.canvas_for(height * ratio, height)
        == resolve_canvas_size(height * ratio, height, 32, 768, 1344 * 768)[::-1]
    )


@pytest.mark.parametrize(
    ("rule", "canvas", "tokens"),
    [
        ("match", (864, 480), [400, 405, 391]),
        ("match", (1344, 768), [1024, 1008, 999]),
        ("max", (864, 480), [1024, 2040, 5440]),
        ("original", (864, 480), [4096, 7296, 5440]),
        (512, (864, 480), [256, 448, 336]),
    ],
)
def test_reference_images_cost_the_tokens_that_comfyui_and_diffusers_give_them(rule, canvas, tokens):
    sizes = [resize.reference_image_size(size, canvas, rule) for size in ((1024, 1024), (1920, 1080), (4032, 3024))]
    assert [width * height // 32**2 for width, height in sizes] == tokens


def test_only_the_original_rule_enlarges_a_video():
    assert [resize.reference_video_size(640, 352, rule) for rule in ("match", "max")] == [(640, 352)] * 2
    assert resize.reference_video_size(640, 360, "original") == resize.reference_video_size(3840, 2160, "match")


@pytest.mark.parametrize("end", ["init_img", "end_img"])
@pytest.mark.parametrize(
    ("side", "canvas"), [({"width": 128}, (128, 64)), ({"height": 96}, (192, 96)), ({}, (1440, 704))]
)
def test_a_side_that_isnt_given_follows_the_keyframe(tmp_path, end, side, canvas):
    media = load(**side, **{end: write_image(tmp_path / "a.png", 100, 50)})
    assert (media.width, media.height) == canvas
    assert media.conditions[0].frames.shape == (1, canvas[1], canvas[0], 3)


def test_stretching_and_cropping_are_announced(tmp_path, caplog):
    wide, square = write_image(tmp_path / "wide.png", 192, 108), write_image(tmp_path / "square.png", 50, 50)
    load(init_img=wide)
    assert not caplog.messages
    load(64, 64, init_img=wide, end_img=square)
    load(64, 64, init_img=square, end_img=wide)
    assert [message.partition("wide.png ")[2][:19] for message in caplog.messages] == [
        "is stretched by 78%",
        "is cropped by 78%, ",
    ]


@pytest.mark.parametrize(("frames", "kept"), [(5, 22), (39, 39), (124, 48)])
def test_cutting_a_reference_is_announced(tmp_path, caplog, frames, kept):
    video, audio = write_media(tmp_path / "dance.mkv"), write_media(tmp_path / "song.mka", fps=None)
    media = load(frames=frames, ref_videos=(video,), ref_audios=(audio,))
    assert (len(media.conditions[0].frames), media.conditions[0].audio.shape[1]) == (kept, kept * 32000 // 24)
    assert "dance.mkv is cut" in caplog.text
    assert ("song.mka is cut" in caplog.text) == (frames < 48)


def test_limits_and_bad_files(tmp_path):
    short, long = write_media(tmp_path / "short.mkv", 1), write_media(tmp_path / "long.mkv", 8, 2)
    (junk := tmp_path / "junk.png").write_text("<html>")
    for message, files in {
        "at most 9": {"ref_images": [junk] * 10},
        "at most 12": {"ref_images": [junk] * 9, "ref_videos": [junk] * 3, "ref_audios": [junk]},
        "only beside": {"ref_audios": [long]},
        "one kind or the other": {"init_img": junk, "ref_images": [junk]},
        r"short\.mkv runs 1\.0 s": {"ref_videos": [short]},
        r"16\.0 s in all": {"ref_videos": [long, long]},
        r"junk\.png can't be read": {"init_img": junk},
        r"gone\.mp4 can't be read": {"ref_videos": [tmp_path / "gone.mp4"]},
    }.items():
        with pytest.raises(h3q.H3QError, match=message):
            load(**files)
