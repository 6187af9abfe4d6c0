"""Builders of media files in the forms that cameras, phones and editors write, from arithmetic written out here."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
from PIL import ImageCms

RATE = 32000
COLORS = np.array([[(190, 40, 35), (170, 120, 90)], [(30, 60, 180), (40, 185, 45)]], np.uint8)

# Kr and Kb of each YUV matrix, by its code point in ITU-T H.273.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
# From linear BT.709, as published in ITU-R BT.2087 and by the ICC for Display P3.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
P3_IN_XYZ_D50 = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]

LOSSLESS = {
    "libx264": {"qp": "0", "preset": "ultrafast"},
    "libx264rgb": {"qp": "0"},
    "libvpx-vp9": {"lossless": "1", "deadline": "realtime"},
    "prores_ks": {"profile": "4444"},
}


def quadrants(width=64, height=32, colors=COLORS):
    """Return an image of four flat colours."""
    return colors.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def quadrant_colors(image):
    """Return the colour in the middle of each quadrant of an image, or of each frame of a video."""
    pixels = np.asarray(image)
    height, width = pixels.shape[-3:-1]
    return pixels[..., height // 4 :: height // 2, width // 4 :: width // 2, :].astype(int)


def srgb_to_light(signal):
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def light_to_srgb(light):
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def hdr_signal(light, transfer):
    """Encode linear BT.709 light, with white at 1, as BT.2100's PQ (16) or HLG (18), with white at 203 nits."""
    nits = 203 * light @ TO_BT2020.T
    if transfer == 16:
        power = (nits / 10000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    luminance = np.maximum(nits @ [0.2627, 0.6780, 0.0593], 1e-9)[..., None]
    scene = nits / 1000 * (luminance / 1000) ** (-1 / 6)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


def yuv_frame(signal, matrix, *, bits=8, full_range=False):
    """Return a 4:2:0 frame, with no tags, from R'G'B' between 0 and 1."""
    red_weight, blue_weight = LUMA_WEIGHTS[matrix]
    luma = signal @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    blue = (signal[..., 2] - luma)[::2, ::2] / (2 - 2 * blue_weight)
    red = (signal[..., 0] - luma)[::2, ::2] / (2 - 2 * red_weight)
    if full_range:
        planes = [255 * luma, 128 + 255 * blue, 128 + 255 * red]
    else:
        planes = [16 + 219 * luma, 128 + 224 * blue, 128 + 224 * red]
    frame = av.VideoFrame(luma.shape[1], luma.shape[0], "yuv420p" if bits == 8 else "yuv420p10le")
    dtype = np.dtype("u1" if bits == 8 else "<u2")
    for plane, values in zip(frame.planes, planes, strict=True):
        rows = np.zeros((plane.height, plane.line_size // dtype.itemsize), dtype)
        rows[:, : plane.width] = np.rint(values * 2 ** (bits - 8))
        plane.update(rows.tobytes())
    return frame


def add_video(file, frames, codec="ffv1", pix_fmt="bgr0", *, rate=2, options=None, **settings):
    """Add a video track for these frames. ``settings`` are attributes of its codec context, such as colour tags."""
    first = as_frame(frames[0])
    track = file.add_stream(codec, rate=rate, options=LOSSLESS.get(codec, {}) if options is None else options)
    track.codec_context.width = first.width
    track.codec_context.height = first.height
    track.codec_context.pix_fmt = pix_fmt
    for name, value in settings.items():
        setattr(track.codec_context, name, value)
    return track


def as_frame(image):
    if isinstance(image, av.VideoFrame):
        return image
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgba" if image.shape[2] == 4 else "rgb24")


def encode_video(track, frames, timestamps=None):
    packets = []
    for image, timestamp in zip(frames, timestamps or range(len(frames)), strict=True):
        frame = as_frame(image)
        frame.pts = timestamp
        packets += track.encode(frame)
    return packets + track.encode()


def encode_audio(track, pieces):
    """Encode (start in seconds, mono samples) pairs, with the samples in every channel."""
    packets = []
    for start, samples in pieces:
        for offset in range(0, len(samples), 640):
            interleaved = samples[offset : offset + 640].repeat(track.codec_context.layout.nb_channels)
            frame = av.AudioFrame.from_ndarray(interleaved[None], "s16", track.codec_context.layout.name)
            frame.sample_rate = track.codec_context.rate
            frame.time_base = Fraction(1, track.codec_context.rate)
            frame.pts = round(start * track.codec_context.rate) + offset
            packets += track.encode(frame)
    return packets + track.encode()


def write_video(path, frames, *args, timestamps=None, display_matrix=None, audio=None, **settings):
    """Write frames, by default at 2 fps so that four make a reference, with any audio as 16-bit mono."""
    with av.open(str(path), "w") as file:
        video_track = add_video(file, frames, *args, **settings)
        if display_matrix:
            video_track.set_display_matrix(display_matrix)
        audio_track = file.add_stream("pcm_s16le", rate=RATE, layout="mono") if audio else None
        file.mux(encode_video(video_track, frames, timestamps))
        if audio:
            file.mux(encode_audio(audio_track, audio))
    return path


def write_audio(path, pieces, codec="pcm_s16le", rate=RATE, layout="mono"):
    with av.open(str(path), "w", "matroska" if path.suffix == ".mka" else None) as file:
        file.mux(encode_audio(file.add_stream(codec, rate=rate, layout=layout), pieces))
    return path


def tone(seconds, hertz, rate=RATE):
    return (8000 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.int16)


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def icc_profile(device_class, color_space, connection_space, tags):
    """Return a version 2 ICC profile with these tags."""
    tags = tags | {b"wtpt": xyz_tag((0.9642, 1, 0.8249))}
    table = io.BytesIO()
    data = io.BytesIO()
    data_start = 132 + 12 * len(tags)
    for name, content in tags.items():
        table.write(struct.pack(">4sII", name, data_start + data.tell(), len(content)))
        data.write(content + bytes(-len(content) % 4))
    header = struct.pack(
        ">I4xI4s4s4s12x4s", data_start + data.tell(), 0x02100000, device_class, color_space, connection_space, b"acsp"
    )
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table.getvalue() + data.getvalue()


def xyz_tag(xyz):
    return struct.pack(">4s4x3i", b"XYZ ", *(round(65536 * value) for value in xyz))


def gamma_tag(gamma):
    return struct.pack(">4s4xIH", b"curv", 1, round(256 * gamma))


def p3_profile(gamma):
    tags = {name: xyz_tag(xyz) for name, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), P3_IN_XYZ_D50, strict=True)}
    return icc_profile(b"mntr", b"RGB ", b"XYZ ", tags | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), gamma_tag(gamma)))


def grey_profile(gamma):
    return icc_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": gamma_tag(gamma)})


def black_ink_profile():
    """Return a CMYK profile in which only the black ink shows, and lightness falls in proportion to it."""
    identity_matrix = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flatten())
    straight_curve = bytes(range(256))
    corners = bytes([255, 128, 128, 0, 128, 128]) * 8
    table = struct.pack(">4s4x3Bx", b"mft1", 4, 3, 2) + identity_matrix + 4 * straight_curve + corners
    return icc_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table + 3 * straight_curve})


def write_media(path, seconds=2, fps=24, layout="stereo", rate=32000, rotation=0):
    """Write frames of 64x32 that brighten with time and have a red top left corner, and a 440 Hz tone."""
    with av.open(path, "w", "matroska" if path.suffix == ".mka" else None) as file:
        video = file.add_stream("libx264", rate=fps, width=64, height=32, options={"crf": "0"}) if fps else None
        audio = file.add_stream("pcm_s16le", rate=rate, layout=layout) if layout else None
        if video:
            if rotation:
                video.set_display_rotation(rotation)
            for i in range(round(seconds * fps)):
                pixels = np.full((32, 64, 3), round(100 * i / fps % 250), np.uint8)
                pixels[:8, :8] = 255, 0, 0
                file.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            file.mux(video.encode())
        if audio:
            tone = (8000 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)).astype(np.int16)
            frame = av.AudioFrame.from_ndarray(
                tone.repeat(audio.codec_context.channels)[None], format="s16", layout=layout
            )
            frame.sample_rate, frame.pts = rate, 0
            file.mux([*audio.encode(frame), *audio.encode()])
    return path
