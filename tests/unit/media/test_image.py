"""Images as cameras and editors save them give what their clean equivalents give."""

import random
import struct
import sys

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin, features

from h3q.errors import H3QError
from h3q.media.image import load_image
from support import media_files as media
from support.media_files import COLORS, quadrant_colors, quadrants

GREY = np.random.default_rng(0).integers(256, size=(21, 34), dtype=np.uint8)
LIGHT = media.srgb_to_light(quadrants() / 255)
# How a camera stores an upright scene under each EXIF orientation.
STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}
# Primaries, transfer curve, and the scene encoded with them.
TAGGED = {
    "sRGB": (1, 13, quadrants() / 255),
    "P3": (12, 13, media.light_to_srgb(LIGHT @ media.TO_P3.T)),
    "PQ": (9, 16, media.hdr_signal(LIGHT, 16)),
    "HLG": (9, 18, media.hdr_signal(LIGHT, 18)),
}
needs_avif = pytest.mark.skipif("avif" not in features.get_supported(), reason="this Pillow has no AVIF")


def saved(path, image, **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(np.ascontiguousarray(image))
    image.save(path, **options)
    return path


def saved_as_heic(path, pixels, **options):
    """Save 8 or 16-bit pixels losslessly, without registering the format with Pillow."""
    pillow_heif = pytest.importorskip("pillow_heif")
    mode = {(): "L", (3,): "RGB", (4,): "RGBA"}[pixels.shape[2:]] + ("" if pixels.dtype == np.uint8 else ";16")
    file = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    file.save(path, quality=-1, chroma=444, **options)
    return path


def orientation_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def in_bytes(signal):
    return np.rint(255 * signal).astype(np.uint8)


def assert_shows(path, expected, levels):
    image = load_image(path)
    assert image.mode == "RGB"
    assert np.abs(quadrant_colors(image) - expected).max() <= levels


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_every_mode(tmp_path, notices, mode):
    deep = {"I;16": GREY.astype(np.uint16) * 257, "F": GREY.astype(np.float32) / 255}
    image = Image.fromarray(deep[mode]) if mode in deep else Image.fromarray(GREY).convert(mode)
    path = saved(tmp_path / ("a.tiff" if mode in ("CMYK", "F") else "a.png"), image)
    assert np.array_equal(load_image(path), np.dstack([GREY] * 3))
    assert not notices()


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp", "heic", pytest.param("avif", marks=needs_avif)])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation(tmp_path, suffix, orientation):
    save = saved_as_heic if suffix == "heic" else saved
    options = {"webp": {"lossless": True}, "avif": {"quality": 100, "speed": 10}}.get(suffix, {})
    stored = STORED[orientation](quadrants(128, 64))
    path = save(tmp_path / f"a.{suffix}", stored, exif=orientation_exif(orientation), **options)
    assert load_image(path).size == (128, 64)
    assert_shows(path, COLORS, levels=2)


def test_a_malformed_exif_field_beside_the_orientation(tmp_path):
    fields = struct.pack("<HHIHxx", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 4, b"abc\0")  # text as a number
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + fields + bytes(4)
    assert_shows(saved(tmp_path / "a.png", np.rot90(quadrants()), exif=exif), COLORS, levels=0)


@pytest.mark.parametrize("kind", ["RGBA", "with a profile", "palette", "16-bit", "HEIC"])
def test_transparency_is_laid_over_white(tmp_path, notices, kind):
    is_opaque = np.array([[[0], [1]], [[1], [1]]], np.uint8)
    black = quadrants(colors=np.dstack([0 * COLORS, 255 * is_opaque]))
    key = quadrants(colors=1 - is_opaque)[..., 0]
    if kind == "HEIC":
        path = saved_as_heic(tmp_path / "a.heic", black)
    elif kind == "palette":
        path = saved(tmp_path / "a.gif", key, transparency=1, optimize=False)
    elif kind == "16-bit":
        path = saved(tmp_path / "a.png", key.astype(np.uint16), transparency=1)
    else:
        path = saved(tmp_path / "a.png", black, icc_profile=media.p3_profile(2) if kind != "RGBA" else None)
    assert_shows(path, 255 - 255 * is_opaque, levels=0)
    assert ["over white" in notice for notice in notices()] == [True]


@pytest.mark.parametrize("kind", ["png", "jpg", "palette", "heic"])
def test_an_rgb_profile(tmp_path, notices, kind):
    stored = in_bytes((LIGHT @ media.TO_P3.T) ** (1 / 2))
    profile = media.p3_profile(gamma=2)
    if kind == "heic":
        path = saved_as_heic(tmp_path / "a.heic", stored, icc_profile=profile)
    elif kind == "palette":
        path = saved(tmp_path / "a.png", Image.fromarray(stored).quantize(4), icc_profile=profile)
    else:
        path = saved(tmp_path / f"a.{kind}", stored, icc_profile=profile, quality=100)
    assert_shows(path, COLORS, levels=4)  # the dim channels of saturated colours magnify 8-bit rounding
    assert not notices()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_grey_profile(tmp_path, dtype):
    linear = np.array([[[20], [60]], [[120], [240]]])
    stored = quadrants(colors=linear)[..., 0] * (np.iinfo(dtype).max // 255)
    path = saved(tmp_path / "a.png", stored.astype(dtype), icc_profile=media.grey_profile(gamma=1))
    assert_shows(path, 255 * media.light_to_srgb(linear / 255), levels=1)


@pytest.mark.parametrize("suffix", ["tiff", "jpg"])
def test_a_cmyk_profile(tmp_path, suffix):
    black = np.array([[[0], [51]], [[102], [153]]], np.uint8)
    image = Image.frombytes("CMYK", (64, 32), quadrants(colors=np.dstack([COLORS, black])).tobytes())
    path = saved(tmp_path / f"a.{suffix}", image, icc_profile=media.black_ink_profile())
    lightness = 100 * (1 - black / 255)
    assert_shows(path, 255 * media.light_to_srgb(((lightness + 16) / 116) ** 3), levels=2)


def test_an_srgb_profile_changes_no_bit(tmp_path, notices):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    assert np.array_equal(load_image(saved(tmp_path / "a.png", pixels, icc_profile=media.srgb_profile())), pixels)
    assert not notices()


@pytest.mark.parametrize(
    "profile",
    [b"junk", media.p3_profile(2)[:200], media.black_ink_profile(), media.grey_profile(1)],
    ids=["junk", "cut short", "CMYK", "grey"],
)
def test_an_unusable_profile_is_ignored_with_a_notice(tmp_path, notices, profile):
    assert_shows(saved(tmp_path / "a.png", quadrants(), icc_profile=profile), COLORS, levels=0)
    assert ["colour profile" in notice for notice in notices()] == [True]


@pytest.mark.parametrize("name", TAGGED)
def test_10_bit_heic_with_colour_tags(tmp_path, name):
    primaries, transfer, signal = TAGGED[name]
    pixels = np.rint(1023 * signal).astype(np.uint16) << 6
    tags = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 0}
    assert_shows(saved_as_heic(tmp_path / "a.heic", pixels, full_range_flag=1, **tags), COLORS, levels=2)


@needs_avif
@pytest.mark.parametrize("name", TAGGED)
def test_avif_with_colour_tags(tmp_path, name):
    primaries, transfer, signal = TAGGED[name]
    path = saved(tmp_path / "a.avif", in_bytes(signal), quality=100, speed=10)
    tagged = struct.pack(">4s2H", b"nclx", primaries, transfer)
    path.write_bytes(path.read_bytes().replace(struct.pack(">4s2H", b"nclx", 1, 13), tagged))
    assert_shows(path, COLORS, levels=8)  # 8 bits of PQ are coarse


@needs_avif
@pytest.mark.skipif("libsvtav1" not in av.codecs_available, reason="this PyAV has no AV1 encoder")
def test_10_bit_hdr_avif_keeps_its_precision(tmp_path):
    frame = media.yuv_frame(media.hdr_signal(LIGHT, 16).repeat(2, axis=0), 9, bits=10)
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 16, "color_range": 1}
    path = media.write_video(tmp_path / "a.avif", [frame], "libsvtav1", "yuv420p10le", options={"crf": "1"}, **tags)
    assert_shows(path, COLORS, levels=4)


@pytest.mark.parametrize("name", TAGGED)
def test_png_with_colour_tags(tmp_path, name):
    primaries, transfer, signal = TAGGED[name]
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
    assert_shows(saved(tmp_path / "a.png", in_bytes(signal), pnginfo=chunks), COLORS, levels=8)


def test_grey_heic_of_an_odd_size_under_another_name(tmp_path):
    path = saved_as_heic(tmp_path / "a.heic", GREY).rename(tmp_path / "a.jpg")
    assert np.array_equal(load_image(path), np.dstack([GREY] * 3))


def test_heic_without_its_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert_shows(saved(tmp_path / "a.png", quadrants()), COLORS, levels=0)
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(H3QError, match="pip install pillow-heif"):
        load_image(tmp_path / "a.heic")


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tiff", "mpo"])
def test_the_first_of_several_images_is_used(tmp_path, notices, suffix):
    others = [Image.fromarray(255 - quadrants())]
    path = saved(tmp_path / f"a.{suffix}", quadrants(), save_all=True, append_images=others, lossless=True)
    assert_shows(path, COLORS, levels=3 if suffix == "mpo" else 0)
    assert len(notices()) == (0 if suffix == "mpo" else 1)  # a phone's JPEG carries its depth map this way


def test_refusals(tmp_path):
    huge = tmp_path / "huge.ppm"
    huge.write_bytes(b"P6 13000 13000 255 ")
    for path, cause in [
        (huge, "150 megapixels"),
        (saved(tmp_path / "strip.png", quadrants(100, 20)), "1:4 to 4:1"),
        (saved(tmp_path / "a.eps", quadrants()), "PostScript"),
        (tmp_path / "absent.png", "can't be read"),
        (tmp_path, "can't be read"),
    ]:
        with pytest.raises(H3QError, match=cause):
            load_image(path)


@pytest.mark.parametrize(
    "suffix", ["png", "jpg", "gif", "webp", "tiff", "heic", pytest.param("avif", marks=needs_avif)]
)
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, suffix):
    save = saved_as_heic if suffix == "heic" else saved
    path = save(tmp_path / f"a.{suffix}", quadrants(), icc_profile=media.p3_profile(2), exif=orientation_exif(6))
    intact = path.read_bytes()
    generator = random.Random(0)
    refusals = []
    for attempt in range(40):
        data = bytearray(intact[: generator.randrange(1, len(intact))] if attempt % 4 == 0 else intact)
        data[generator.randrange(min(len(data), 700))] = generator.randrange(256)
        path.write_bytes(data)
        try:
            assert load_image(path).mode == "RGB"
        except H3QError as error:
            refusals.append(str(error))
    assert refusals
    assert all(str(path) in refusal for refusal in refusals)
