"""Reading a video file or saved latents as frames and audio to be compared."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor

from h3q.errors import H3QError
from h3q.media.container import main_track, opened, video_tracks
from h3q.pipeline.latents import load_latents
from h3q.spec import AUDIO_LATENTS_PER_SECOND, MAX_SIDE

MAX_SAMPLES = 2**28  # in all channels: 46 minutes of stereo at 48 kHz


@dataclass(frozen=True)
class Signal:
    """One side of a comparison. Its frames are read as they are needed, and only once."""

    path: Path
    is_latents: bool
    frames: Iterator[Tensor]  # each [channels, height, width]
    peak: float  # the range of the frames' values
    audio: Tensor  # [channels, samples]; empty if there is none
    sample_rate: int

    @property
    def kind(self) -> str:
        """What the file holds, in words."""
        return "latents" if self.is_latents else "a clip"


def read_signal(path: Path) -> Signal:
    """Open a video file or saved latents, with no resizing or resampling."""
    if path.suffix.lower() in (".safetensors", ".sft"):
        return _read_latents(path)
    audio, sample_rate = _read_audio(path)
    return Signal(path, is_latents=False, frames=_read_frames(path), peak=255.0, audio=audio, sample_rate=sample_rate)


def _read_latents(path: Path) -> Signal:
    latents = load_latents(path)[0]
    is_finite = latents.video.isfinite().all() and latents.audio.isfinite().all()
    if not is_finite or latents.video.numel() == 0:
        raise H3QError(f"{path} is empty, or holds NaN or infinity. Generate it again.")
    return Signal(
        path,
        is_latents=True,
        frames=iter(latents.video[0].unbind(1)),
        peak=float(latents.video.max() - latents.video.min()) or 1.0,
        audio=latents.audio.flatten(0, 1),
        sample_rate=AUDIO_LATENTS_PER_SECOND,
    )


def _read_frames(path: Path) -> Iterator[Tensor]:
    """Yield a file's frames as RGB values from 0 to 255."""
    with opened(path) as container:
        track = main_track(video_tracks(container))
        if track is None:
            raise H3QError(f"{path} has no video. Give a clip or saved latents.")
        for frame in container.decode(track):
            if max(frame.width, frame.height) > MAX_SIDE:
                raise H3QError(f"{path} is over the limit of {MAX_SIDE} pixels a side. Compare smaller clips.")
            yield torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1).float()


def _read_audio(path: Path) -> tuple[Tensor, int]:
    """Return a file's audio and its sample rate, which is 0 if it has none."""
    pieces = []
    samples = 0
    with opened(path) as container:
        track = main_track(container.streams.audio)
        if track is None:
            return torch.empty(0, 0), 0
        to_float = av.AudioResampler("fltp")
        formats = set()
        for frame in container.decode(track):
            formats.add((frame.format.name, frame.layout.name, frame.sample_rate))
            if len(formats) > 1:
                raise H3QError(f"{path} changes its audio format part of the way through. Re-encode it.")
            samples += frame.samples * frame.layout.nb_channels
            if samples > MAX_SAMPLES:
                raise H3QError(f"{path} has over {MAX_SAMPLES:,} samples of sound, the limit. Compare shorter clips.")
            pieces += [piece.to_ndarray() for piece in to_float.resample(frame)]
    if not pieces:
        return torch.empty(0, 0), 0
    return torch.from_numpy(np.concatenate(pieces, axis=1)), frame.sample_rate
