"""Pictures, videos and sound as people save them."""

import numpy as np
import pytest
import torch
from PIL import Image

import h3q
from h3q.pipeline import media
from helpers import write_media

GREY = np.random.default_rng(0).integers(256, size=(21, 34), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _small_canvas(monkeypatch):
    monkeypatch.setattr(media, "canvas_for", lambda width, height: (int(width), int(height)))


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "F", "turned"])
def test_pictures(tmp_path, mode):
    arrays = {"I;16": GREY.astype(np.uint16) * 257, "F": GREY.astype(np.float32) / 255, "turned": np.rot90(GREY)}
    image = Image.fromarray(arrays[mode]) if mode in arrays else Image.fromarray(GREY).convert(mode)
    path, exif = tmp_path / ("a.tiff" if mode in ("CMYK", "F") else "a.png"), Image.Exif()
    exif[0x112] = 6 if mode == "turned" else 1
    image.save(path, exif=exif)
    assert np.array_equal(media.load_image(path), GREY[..., None].repeat(3, 2))


def test_transparency_is_laid_over_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert media.load_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("fps", [8, 24, 25, 60])
def test_any_frame_rate_keeps_its_timing(tmp_path, fps):
    video = media.load_video(write_media(tmp_path / "a.mp4", fps=fps, layout=None))
    assert (len(video.frames), video.has_audio) == (48, False)
    assert np.abs(video.frames[:, 20, 40, 0] / 100 - np.arange(48) / 24).max() < 1 / fps + 0.03


@pytest.mark.parametrize(("degrees", "corner"), [(0, (0, 0)), (90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))])
def test_rotation_is_anticlockwise_as_ffmpeg_defines_it(tmp_path, degrees, corner):
    frame = media.load_video(write_media(tmp_path / "a.mp4", layout=None, rotation=degrees)).frames[0]
    assert frame.shape[:2] == ((64, 32) if degrees % 180 else (32, 64))
    assert frame[corner][0] > 200


@pytest.mark.parametrize(("layout", "rate"), [("mono", 8000), ("stereo", 44100), ("5.1", 48000)])
def test_sound(tmp_path, layout, rate):
    path = write_media(tmp_path / "a.mkv", layout=layout, rate=rate)
    for sound in (media.load_sound(path), media.load_video(path).audio):
        assert sound.shape == (2, 64000)
        assert torch.fft.rfft(sound).abs().argmax(1).tolist() == [880, 880]
        assert 0.23 < sound.abs().max() <= 1


def test_limits_and_bad_files(tmp_path):
    short, long = write_media(tmp_path / "short.mkv", 1), write_media(tmp_path / "long.mkv", 8, 2)
    (junk := tmp_path / "junk.png").write_text("<html>")
    for message, arguments in {
        "at most 9": (None, None, [junk] * 10, [], []),
        "at most 12": (None, None, [junk] * 9, [junk] * 3, [junk]),
        "only beside": (None, None, [], [], [long]),
        "one kind or the other": (junk, None, [junk], [], []),
        r"short\.mkv runs 1\.0 s": (None, None, [], [short], []),
        r"16\.0 s in all": (None, None, [], [long, long], []),
        r"junk\.png can't be read": (junk, None, [], [], []),
        r"gone\.mp4 can't be read": (None, None, [], [tmp_path / "gone.mp4"], []),
    }.items():
        with pytest.raises(h3q.H3QError, match=message):
            media.load_media(*arguments)
