"""Comparing two clips, or two sets of saved latents, a frame at a time."""

import math
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.errors import H3QError
from h3q.outputs import atomic_write, check_output
from h3q.paths import PathLike, user_path
from h3q.quality import metrics
from h3q.quality.chart import FramePair, draw_comparison
from h3q.quality.clips import Signal, read_signal


@dataclass(frozen=True)
class Comparison:
    """How far one clip is from another. Ratios are in dB, and infinite where nothing differs."""

    psnr_mean: float
    psnr_min: float
    ssim: float
    audio_snr: float | None  # None if neither has audio
    psnr_by_frame: list[float]

    @property
    def identical(self) -> bool:
        """Whether every frame and every sample is the same."""
        return self.psnr_min == math.inf and self.audio_snr in (None, math.inf)

    def lines(self) -> list[str]:
        """Return the report that ``h3q compare`` prints."""
        if self.identical:
            return ["identical"]
        return [f"video: {self._describe_video()}", f"audio: {self._describe_audio()}"]

    def _describe_video(self) -> str:
        if self.psnr_min == math.inf:
            return "the same"
        worst = self.psnr_by_frame.index(min(self.psnr_by_frame))
        return (
            f"PSNR mean {self.psnr_mean:.2f} dB, minimum {self.psnr_min:.2f} dB (frame {worst}), SSIM {self.ssim:.4f}"
        )

    def _describe_audio(self) -> str:
        if self.audio_snr is None:
            return "none"
        if self.audio_snr == math.inf:
            return "the same"
        return f"SNR {self.audio_snr:.2f} dB"


@dataclass
class _VideoScores:
    """Each frame's scores, and the only frames that are kept: the first, the worst and the last."""

    psnrs: list[float] = field(default_factory=list)
    ssims: list[float] = field(default_factory=list)
    lowest_psnr: float = math.inf
    is_identical: bool = True
    examples: dict[str, FramePair] = field(default_factory=dict)

    def add(self, pair: FramePair, peak: float) -> None:
        """Score the next frame."""
        is_equal = torch.equal(pair.a, pair.b)
        psnr = metrics.psnr(pair.a, pair.b, peak)
        self.psnrs.append(psnr)
        self.ssims.append(1.0 if is_equal else metrics.ssim(pair.a, pair.b, peak))
        self.is_identical = self.is_identical and is_equal
        self.examples.setdefault("first", pair)
        if psnr < self.lowest_psnr:
            self.lowest_psnr = psnr
            self.examples["worst"] = pair
        self.examples["last"] = pair


def compare(a: PathLike, b: PathLike, *, picture: PathLike | None = None, force: bool = False) -> Comparison:
    """Measure ``b`` against ``a``: two clips of one size and length, or two ``.latents.safetensors`` files.

    Args:
        picture: a PNG to write, with frames side by side and the error over time.
        force: replace that if it exists.
    """
    paths = [user_path(a), user_path(b)]
    image_path = user_path(picture) if picture else None
    if image_path:
        _check_image_path(image_path, paths, force)
    first, second = map(read_signal, paths)
    if first.is_latents != second.is_latents:
        raise H3QError(
            f"{first.path} is {first.kind} and {second.path} is {second.kind}. `h3q decode` makes a clip from latents."
        )
    first_audio, second_audio = _audio_of_equal_length(first, second)
    video = _score_video(first, second)
    if image_path:
        snrs = _snr_by_frame(first_audio, second_audio, len(video.psnrs))
        with atomic_write(image_path, force=force) as partial:
            draw_comparison(first, second, video.examples, video.psnrs, snrs).save(partial, "PNG")
    return Comparison(
        psnr_mean=math.inf if video.is_identical else fmean(video.psnrs),
        psnr_min=math.inf if video.is_identical else video.lowest_psnr,
        ssim=fmean(video.ssims),
        audio_snr=_audio_snr(first_audio, second_audio),
        psnr_by_frame=video.psnrs,
    )


def _check_image_path(path: Path, inputs: list[Path], force: bool) -> None:
    if path.suffix.lower() != ".png":
        raise H3QError(f"{path} doesn't end in .png, the only picture that h3q writes. Change its name.")
    check_output(path, force=force, inputs=inputs)


def _score_video(first: Signal, second: Signal) -> _VideoScores:
    """Score each pair of frames, and refuse clips of different sizes or lengths."""
    scores = _VideoScores()
    for number, (a, b) in enumerate(zip_longest(first.frames, second.frames)):
        if a is None or b is None:
            raise _mismatch(first, second, f"length: one ends after {number} frames")
        if a.shape != b.shape:
            raise _mismatch(first, second, f"size: {a.shape[2]}x{a.shape[1]} and {b.shape[2]}x{b.shape[1]}")
        scores.add(FramePair(number, a, b), first.peak)
    if not scores.psnrs:
        raise H3QError(f"{first.path} has no frames. Give a clip that plays.")
    return scores


def _audio_of_equal_length(first: Signal, second: Signal) -> tuple[Tensor, Tensor]:
    """Return both signals' audio, with the shorter padded by silence."""
    if _audio_format(first) != _audio_format(second):
        raise _mismatch(first, second, f"sound: {_audio_format(first)} and {_audio_format(second)}")
    length = max(first.audio.shape[1], second.audio.shape[1])
    return _padded(first.audio, length), _padded(second.audio, length)


def _padded(audio: Tensor, length: int) -> Tensor:
    return F.pad(audio, (0, length - audio.shape[1]))


def _audio_format(signal: Signal) -> str:
    return f"{len(signal.audio)} channels at {signal.sample_rate} Hz" if signal.sample_rate else "none"


def _audio_snr(a: Tensor, b: Tensor) -> float | None:
    if not a.numel():
        return None
    return math.inf if torch.equal(a, b) else metrics.snr(a, b)


def _snr_by_frame(a: Tensor, b: Tensor, frames: int) -> list[float]:
    """Return the SNR of the audio that plays during each frame."""
    if not a.numel():
        return []
    chunks = zip(a.tensor_split(frames, dim=1), b.tensor_split(frames, dim=1), strict=True)
    return [metrics.snr(chunk_a, chunk_b) for chunk_a, chunk_b in chunks]


def _mismatch(first: Signal, second: Signal, difference: str) -> H3QError:
    return H3QError(f"{first.path} and {second.path} differ in {difference}. Compare two runs of the same request.")
