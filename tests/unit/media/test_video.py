"""Videos as phones and editors write them give what their clean equivalents give."""

import random
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from PIL import Image, features

from h3q.errors import H3QError
from h3q.media import render, video
from support import media_files as media
from support.media_files import COLORS, quadrant_colors, quadrants, write_media, write_video, yuv_frame

SIGNAL = quadrants() / 255
ONE = 1 << 16  # in a display matrix
needs_display_matrix = pytest.mark.skipif(
    not hasattr(av.VideoStream, "set_display_matrix"), reason="this PyAV can't write a display matrix"
)


def own_size(width, height):
    return round(width), round(height)


def load(path, canvas=own_size):
    return video.load_video(path, canvas)


def assert_shows(path, expected=COLORS, levels=0, canvas=own_size):
    frames = load(path, canvas).frames
    assert len(frames) == 48
    assert np.abs(quadrant_colors(frames) - expected).max() <= levels


def greys(*levels):
    return [np.full((32, 64, 3), level, np.uint8) for level in levels]


def levels_of(path):
    return load(path).frames[:, 16, 32, 0].tolist()


def joined(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def test_a_clean_video_is_ffmpegs_frames_resized_by_lanczos(tmp_path, notices):
    noise = list(np.random.default_rng(0).integers(256, size=(48, 32, 64, 3), dtype=np.uint8))
    path = write_video(tmp_path / "a.mp4", noise, "libx264", "yuv420p", rate=24)
    with av.open(path) as file:
        expected = [frame.to_image().resize((96, 48), Image.Resampling.LANCZOS) for frame in file.decode(video=0)]
    assert np.array_equal(load(path, lambda width, height: (96, 48)).frames, np.stack(expected))
    assert not notices()


def test_the_default_canvas_is_looked_up_at_each_call(tmp_path, monkeypatch, notices):
    monkeypatch.setattr(video, "canvas_for", lambda width, height: (32, 128))
    assert video.load_video(write_video(tmp_path / "a.mkv", [quadrants()] * 4)).frames.shape == (48, 128, 32, 3)
    assert ["stretched from 64x32 to 32x128" in notice for notice in notices()] == [True]


@pytest.mark.parametrize("fps", [8, 24, 25, 60])
def test_any_frame_rate_keeps_its_timing(tmp_path, fps):
    clip = load(write_media(tmp_path / "a.mp4", fps=fps, layout=None))
    assert clip.audio is None
    assert len(clip.frames) == 48
    assert np.abs(clip.frames[:, 20, 40, 0] / 100 - np.arange(48) / 24).max() < 1 / fps + 0.03


@pytest.mark.parametrize("late", [0, 24 * 3600])
@pytest.mark.parametrize("suffix", ["mkv", "mov"])
def test_a_variable_rate_and_a_late_start(tmp_path, notices, suffix, late):
    timestamps = [late + tick for tick in (0, 1, 2, 30, 47)]
    frames = greys(10, 20, 30, 40, 50)
    path = write_video(tmp_path / f"a.{suffix}", frames, "libx264rgb", "rgb24", rate=24, timestamps=timestamps)
    assert levels_of(path) == [10, 20] + [30] * 28 + [40] * 17 + [50]
    assert not notices()


@pytest.mark.parametrize("suffix", ["avi", "mp4", "mkv", "ts", "h264"])
def test_b_frames_are_shown_in_order(tmp_path, suffix):
    options = {"crf": "1", "x264-params": "bframes=3:b-adapt=0:scenecut=0"}
    frames = greys(*range(0, 240, 5))
    path = write_video(tmp_path / f"a.{suffix}", frames, "libx264", "yuv420p", rate=24, options=options)
    assert levels_of(path) == pytest.approx(range(0, 240, 5), abs=2)


def test_an_edit_list_hides_the_frames_that_were_trimmed(tmp_path, notices):
    frames = greys(*range(0, 220, 5))  # 22 s, of which the first 20 come before time zero
    path = write_video(tmp_path / "a.mp4", frames, "libx264rgb", "rgb24", timestamps=range(-40, 4))
    assert levels_of(path) == np.repeat([200, 205, 210, 215], 12).tolist()
    assert not notices()


@needs_display_matrix
@pytest.mark.parametrize(
    "matrix", [(x, 0, 0, y) for x in (1, -1) for y in (1, -1)] + [(0, x, y, 0) for x in (1, -1) for y in (1, -1)]
)
def test_every_display_matrix(tmp_path, matrix):
    a, b, c, d = matrix
    stored = np.random.default_rng(0).integers(256, size=(8, 16, 3), dtype=np.uint8)
    y, x = np.indices(stored.shape[:2])
    shown_x = a * x + c * y
    shown_y = b * x + d * y
    expected = np.zeros((np.ptp(shown_y) + 1, np.ptp(shown_x) + 1, 3), np.uint8)
    expected[shown_y - shown_y.min(), shown_x - shown_x.min()] = stored
    display_matrix = [a * ONE, b * ONE, 0, c * ONE, d * ONE, 0, 0, 0, 1 << 30]
    path = write_video(tmp_path / "a.mov", [stored] * 4, "png", "rgb24", display_matrix=display_matrix)
    assert np.array_equal(load(path).frames[0], expected)


@needs_display_matrix
@pytest.mark.parametrize("has_side_data", [True, False])
@pytest.mark.parametrize(("degrees", "corner"), [(90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1)), (80, (-1, 0))])
def test_rotation_is_anticlockwise(tmp_path, monkeypatch, notices, degrees, corner, has_side_data):
    if not has_side_data:
        monkeypatch.setattr(render, "_side_data", lambda frame: {})
    frame = load(write_media(tmp_path / "a.mp4", fps=2, layout=None, rotation=degrees)).frames[0]
    assert frame.shape[:2] == ((32, 64) if degrees == 180 else (64, 32))
    assert frame[corner][0] > 200
    assert len(notices()) == (1 if degrees == 80 else 0)


def test_pixels_that_are_not_square(tmp_path):
    frames = [yuv_frame(quadrants(32, 32) / 255, 6)] * 4
    path = write_video(tmp_path / "a.mp4", frames, "libx264", "yuv420p", sample_aspect_ratio=Fraction(2))
    assert load(path).frames.shape == (48, 32, 64, 3)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", [1, 6, 9])
@pytest.mark.parametrize(("codec", "name"), [("libx264", "a.mp4"), ("ffv1", "a.mkv")])
def test_every_matrix_and_range(tmp_path, codec, name, matrix, full_range):
    frames = [yuv_frame(SIGNAL, matrix, full_range=full_range)] * 4
    tags = {"colorspace": matrix, "color_range": 2 if full_range else 1}
    assert_shows(write_video(tmp_path / name, frames, codec, "yuv420p", **tags), levels=3)


@pytest.mark.parametrize(
    ("size", "matrix"), [((1280, 544), 1), ((720, 1280), 1), ((960, 720), 1), ((720, 576), 6), ((480, 852), 6)]
)
def test_untagged_video_is_bt709_if_it_is_hd(tmp_path, size, matrix):
    frames = [yuv_frame(quadrants(*size) / 255, matrix)] * 2
    path = write_video(tmp_path / "a.mp4", frames, "libx264", "yuv420p", rate=1)
    assert_shows(path, levels=3, canvas=lambda width, height: (32, 32))


@pytest.mark.parametrize("canvas", [own_size, lambda width, height: (32, 16)], ids=["own size", "shrunk"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "signal"),
    [
        (9, 16, media.hdr_signal(SIGNAL**2.4, 16)),
        (9, 18, media.hdr_signal(SIGNAL**2.4, 18)),
        (9, 14, (SIGNAL**2.4 @ media.TO_BT2020.T) ** (1 / 2.4)),
        (12, 1, (SIGNAL**2.4 @ media.TO_P3.T) ** (1 / 2.4)),
        (12, 13, media.light_to_srgb(media.srgb_to_light(SIGNAL) @ media.TO_P3.T)),
    ],
    ids=["PQ", "HLG", "SDR BT.2020", "P3", "Display P3"],
)
def test_hdr_and_wide_gamut(tmp_path, primaries, transfer, signal, canvas):
    tags = {"colorspace": 9, "color_primaries": primaries, "color_trc": transfer, "color_range": 1}
    path = write_video(tmp_path / "a.mkv", [yuv_frame(signal, 9, bits=10)] * 4, "ffv1", "yuv420p10le", **tags)
    assert_shows(path, levels=3, canvas=canvas)


def test_hdr_colours_do_not_bleed_at_edges(tmp_path):
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 16, "color_range": 1}
    frame = yuv_frame(media.hdr_signal(SIGNAL**2.4, 16), 9, bits=10)
    shown = load(write_video(tmp_path / "a.mkv", [frame] * 4, "ffv1", "yuv420p10le", **tags)).frames[0]
    assert np.array_equal(shown, quadrants(colors=quadrant_colors(shown)))


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_highlights_are_rolled_off_rather_than_clipped(tmp_path, transfer):
    nits = np.array([[[203], [400]], [[650], [1000]]])
    signal = media.hdr_signal(quadrants(colors=nits.repeat(3, axis=2)) / 203, transfer)
    tags = {"color_trc": transfer}  # and no others, as some tools leave it
    path = write_video(tmp_path / "a.mkv", [yuv_frame(signal, 9, bits=10)] * 4, "ffv1", "yuv420p10le", **tags)
    white, bright, brighter, peak = quadrant_colors(load(path).frames[0])[..., 1].flatten()
    assert 220 < white < bright < brighter < peak
    assert peak >= 254


def test_dolby_vision_needs_an_ordinary_base_layer(tmp_path, monkeypatch):
    monkeypatch.setattr(render, "_side_data", lambda frame: {"DOVI_RPU_BUFFER": b""})
    frames = [yuv_frame(media.hdr_signal(SIGNAL**2.4, 18), 9, bits=10)] * 4
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 18}
    assert_shows(write_video(tmp_path / "profile8.mkv", frames, "ffv1", "yuv420p10le", **tags), levels=3)
    with pytest.raises(H3QError, match="Dolby Vision profile 5"):
        load(write_video(tmp_path / "profile5.mkv", frames, "ffv1", "yuv420p10le"))


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.mov", "qtrle", "argb"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.mkv", "ffv1", "yuva420p"),
    ],
)
def test_alpha_is_laid_over_white(tmp_path, notices, name, codec, pix_fmt):
    alpha = np.array([[[0], [128]], [[255], [255]]], np.uint8)
    path = write_video(tmp_path / name, [quadrants(colors=np.dstack([COLORS, alpha]))] * 4, codec, pix_fmt)
    assert_shows(path, 255 + (COLORS - 255.0) * alpha / 255, levels=3)
    assert ["over white" in notice for notice in notices()] == [True]


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_animations_keep_their_delays_and_are_laid_over_white(tmp_path, notices, suffix):
    images = [Image.new("RGBA", (64, 32), (level, level, level, 255)) for level in (10, 20, 30)]
    for image in images:
        image.paste((0, 0, 0, 0), (0, 0, 8, 8))
    path = tmp_path / f"a.{suffix}"
    images[0].save(path, save_all=True, append_images=images[1:], duration=[250, 750, 1500], loop=0, lossless=True)
    assert levels_of(path) == [10] * 6 + [20] * 18 + [30] * 36
    assert ["over white" in notice for notice in notices()] == [True]
    assert (load(path).frames[:, :8, :8] == 255).all()


@pytest.mark.skipif("avif" not in features.get_supported(), reason="this Pillow has no AVIF")
def test_animated_avif(tmp_path):
    first, second = map(Image.fromarray, greys(10, 200))
    first.save(tmp_path / "a.avif", save_all=True, append_images=[second], duration=[500, 1500], speed=10)
    assert levels_of(tmp_path / "a.avif") == pytest.approx([10] * 12 + [200] * 36, abs=1)


def test_interlaced_video_has_no_combing(tmp_path):
    frames = []
    for index in range(4):
        frame = np.full((32, 64, 3), 40 * index, np.uint8)
        frame[1::2] += 20  # the second field is half a frame later in a fade
        frames.append(frame)
    options = {"crf": "1", "flags": "+ildct", "x264-params": "tff=1"}
    loaded = load(write_video(tmp_path / "a.mp4", frames, "libx264", "yuv420p", options=options)).frames.astype(int)
    assert len(loaded) == 48
    assert np.abs(np.diff(loaded[12:36, 4:-4], axis=1)).max() <= 3
    assert np.abs(loaded[12:36:12, 16, 32, 0] - [40, 80]).max() <= 22


def test_recordings_joined_end_to_end_may_change_size_and_colour_tags(tmp_path, notices):
    parts = []
    for size, matrix in [((64, 32), 6), ((128, 64), 1), ((32, 32), 6)]:
        frames = [yuv_frame(quadrants(*size) / 255, matrix)] * 24
        part = tmp_path / f"{len(parts)}.ts"
        parts.append(write_video(part, frames, "libx264", "yuv420p", rate=24, colorspace=matrix, color_range=1))
    frames = load(joined(tmp_path / "a.ts", *parts)).frames
    assert frames.shape == (72, 32, 64, 3)
    assert np.abs(quadrant_colors(frames[:48]) - COLORS).max() <= 3
    assert np.abs(quadrant_colors(frames[48:, :, 16:48]) - COLORS).max() <= 3
    assert not frames[48:, :, :16].any()
    assert ["black bars" in notice for notice in notices()] == [True]


def test_the_default_of_several_tracks_is_used(tmp_path, notices):
    with av.open(tmp_path / "a.mkv", "w") as file:
        tracks = [media.add_video(file, greys(0)) for _ in range(2)]
        tracks[1].disposition = Disposition.default.value
        for track, level in zip(tracks, (10, 20), strict=True):
            file.mux(media.encode_video(track, greys(level) * 4))
    assert levels_of(tmp_path / "a.mkv") == [20] * 48
    assert ["2 video tracks, and only number 2" in notice for notice in notices()] == [True]


def test_a_file_that_was_cut_short_gets_a_notice(tmp_path, notices):
    noise = list(np.random.default_rng(0).integers(256, size=(12, 32, 64, 3), dtype=np.uint8))
    path = write_video(tmp_path / "a.mkv", noise)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert 48 <= len(load(path).frames) <= 96
    assert any("cut short" in notice for notice in notices())


@pytest.mark.parametrize(("count", "cause"), [(1, "2 s or more"), (5, "runs 0.2 s"), (364, "Trim it")])
def test_lengths_that_h3_does_not_take(tmp_path, count, cause):
    with pytest.raises(H3QError, match=cause):
        load(write_video(tmp_path / "a.mp4", greys(0) * count, "libx264", "yuv420p", rate=24))


def test_h3s_own_longest_clip_is_taken(tmp_path):
    assert len(load(write_video(tmp_path / "a.mp4", greys(0) * 362, "libx264", "yuv420p", rate=24)).frames) == 362


def test_a_long_video_is_refused_before_any_frame_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "video_frames", None)
    with pytest.raises(H3QError, match="Trim it"):
        load(write_video(tmp_path / "a.mkv", greys(0) * 40))


def test_limits_on_pixels_and_packets(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mkv", greys(0) * 8)
    for limit, cause in [("frames.MAX_VIDEO_PIXELS", "megapixels"), ("container.MAX_PACKETS", "packets")]:
        with monkeypatch.context() as patch:
            patch.setattr(f"h3q.media.{limit}", 4)
            with pytest.raises(H3QError, match=cause):
                load(path)


def test_frames_are_held_once(tmp_path):
    path = write_video(tmp_path / "a.mkv", greys(*range(48)), rate=24)
    tracemalloc.start()
    try:
        frames = load(path, lambda width, height: (256, 128)).frames
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert frames.nbytes <= peak < 1.3 * frames.nbytes


def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = write_video(tmp_path / "other.ts", greys(0) * 48, "libx264", "yuv420p", rate=24)
    playlists = {
        "a.ffconcat": "ffconcat version 1.0\nfile other.ts\n",
        "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{other}\n#EXT-X-ENDLIST\n",
    }
    for name, text in playlists.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(H3QError, match="can't be read"):
            load(tmp_path / name)


@pytest.mark.parametrize("suffix", ["mov", "mkv"])
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, suffix):
    path = write_video(
        tmp_path / f"a.{suffix}", greys(1, 2, 3, 4), "libx264", "yuv420p", audio=[(0, media.tone(0.01, 9))]
    )
    intact = path.read_bytes()
    generator = random.Random(0)
    refusals = []
    for _ in range(25):
        data = bytearray(intact)
        for _ in range(6):
            data[generator.randrange(len(data))] = generator.randrange(256)
        path.write_bytes(data)
        try:
            assert load(path, lambda width, height: (8, 8)).frames.shape[1:] == (8, 8, 3)
        except H3QError as error:
            refusals.append(str(error))
    assert refusals
    assert all(str(path) in refusal for refusal in refusals)
