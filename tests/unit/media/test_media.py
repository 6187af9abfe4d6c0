"""Pictures, videos and sound as people save them."""

import numpy as np
import pytest
import torch
from PIL import Image

from h3q.media.audio import load_audio
from h3q.media.image import load_image
from h3q.media.video import load_video
from support.helpers import write_media

GREY = np.random.default_rng(0).integers(256, size=(21, 34), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _small_canvas(monkeypatch):
    monkeypatch.setattr("h3q.media.video.canvas_for", lambda width, height: (int(width), int(height)))


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "F", "turned"])
def test_pictures(tmp_path, mode):
    arrays = {"I;16": GREY.astype(np.uint16) * 257, "F": GREY.astype(np.float32) / 255, "turned": np.rot90(GREY)}
    image = Image.fromarray(arrays[mode]) if mode in arrays else Image.fromarray(GREY).convert(mode)
    path, exif = tmp_path / ("a.tiff" if mode in ("CMYK", "F") else "a.png"), Image.Exif()
    exif[0x112] = 6 if mode == "turned" else 1
    image.save(path, exif=exif)
    assert np.array_equal(load_image(path), GREY[..., None].repeat(3, 2))


def test_transparency_is_laid_over_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("fps", [8, 24, 25, 60])
def test_any_frame_rate_keeps_its_timing(tmp_path, fps):
    video = load_video(write_media(tmp_path / "a.mp4", fps=fps, layout=None))
    assert (len(video.frames), video.audio) == (48, None)
    assert np.abs(video.frames[:, 20, 40, 0] / 100 - np.arange(48) / 24).max() < 1 / fps + 0.03


@pytest.mark.parametrize(("degrees", "corner"), [(0, (0, 0)), (90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))])
def test_rotation_is_anticlockwise_as_ffmpeg_defines_it(tmp_path, degrees, corner):
    frame = load_video(write_media(tmp_path / "a.mp4", layout=None, rotation=degrees)).frames[0]
    assert frame.shape[:2] == ((64, 32) if degrees % 180 else (32, 64))
    assert frame[corner][0] > 200


@pytest.mark.parametrize(("layout", "rate"), [("mono", 8000), ("stereo", 44100), ("5.1", 48000)])
def test_sound(tmp_path, layout, rate):
    path = write_media(tmp_path / "a.mkv", layout=layout, rate=rate)
    for sound in (load_audio(path), load_video(path).audio):
        assert sound.shape == (2, 64000)
        assert torch.fft.rfft(sound).abs().argmax(1).tolist() == [880, 880]
        assert 0.23 < sound.abs().max() <= 1
