"""Small clips to continue or edit, and reading outputs back without h3q."""

import av
import numpy as np

from support.media_files import tone, write_video


def moving_bar(frames, width=64, height=32):
    """Return frames that all differ: a white bar that moves over a colour that changes."""
    video = np.zeros((frames, height, width, 3), np.uint8)
    for i in range(frames):
        video[i, :, :, i % 3] = 40 + 3 * i % 200
        video[i, :, i % width] = 255
    return video


def write_clip(path, frames, width=64, height=32):
    """Write a lossless clip at 24 fps with a 440 Hz tone, and return its path."""
    return write_video(path, moving_bar(frames, width, height), rate=24, audio=[(0, tone(frames / 24, 440))])


def frames_of(path):
    with av.open(str(path)) as clip:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)])


def samples_of(path):
    """Return a file's left channel as 16-bit values, and its rate."""
    with av.open(str(path)) as clip:
        rate = clip.streams.audio[0].rate
        resampler = av.AudioResampler("s16p", rate=rate)
        pieces = [piece.to_ndarray()[0] for frame in clip.decode(audio=0) for piece in resampler.resample(frame)]
    return np.concatenate(pieces), rate


def audio_packets(path):
    """Return the time and the bytes of each of a file's audio packets."""
    with av.open(str(path)) as clip:
        return [(float(each.pts * each.time_base), bytes(each)) for each in clip.demux(audio=0) if each.size]
