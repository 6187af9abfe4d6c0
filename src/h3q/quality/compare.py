"""Comparing two clips, or two sets of saved latents, a frame at a time."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.errors import H3QError
from h3q.outputs import atomic_write, check_output
from h3q.paths import PathLike
from h3q.quality import metrics
from h3q.quality.clips import Signal, read_signal
from h3q.quality.picture import draw


@dataclass(frozen=True)
class Comparison:
    """Ratios are in dB, and infinite where nothing differs."""

    psnr_mean: float
    psnr_min: float
    ssim: float
    audio_snr: float | None  # None if neither has sound
    psnr_by_frame: list[float]

    @property
    def identical(self) -> bool:
        return self.psnr_min == math.inf and self.audio_snr in (None, math.inf)

    def lines(self) -> list[str]:
        if self.identical:
            return ["identical"]
        worst = self.psnr_by_frame.index(min(self.psnr_by_frame))
        video = (
            f"PSNR mean {self.psnr_mean:.2f} dB, minimum {self.psnr_min:.2f} dB (frame {worst}), SSIM {self.ssim:.4f}"
        )
        audio = {None: "none", math.inf: "the same"}.get(self.audio_snr) or f"SNR {self.audio_snr:.2f} dB"
        return [f"video: {'the same' if self.psnr_min == math.inf else video}", f"audio: {audio}"]


def compare(a: PathLike, b: PathLike, *, picture: PathLike | None = None, force: bool = False) -> Comparison:
    """Measure ``b`` against ``a``: two clips of one size and length, or two ``.latents.safetensors`` files.

    Args:
        picture: a PNG to write, with frames side by side and the error over time.
        force: replace that if it exists.
    """
    paths, picture = [Path(path).expanduser() for path in (a, b)], Path(picture).expanduser() if picture else None
    if picture:
        if picture.suffix.lower() != ".png":
            raise H3QError(f"{picture} doesn't end in .png, the only picture that h3q writes. Change its name.")
        check_output(picture, force=force, inputs=paths)
    first, second = map(read_signal, paths)
    sounds, same = _sounds(first, second), True
    psnrs, ssims, shown = list[float](), list[float](), dict[str, tuple[int, Tensor, Tensor]]()
    lowest = math.inf
    for i, (x, y) in enumerate(zip_longest(first.frames, second.frames)):
        if x is None or y is None:
            raise _unlike(first, second, f"length: one ends after {i} frames")
        if x.shape != y.shape:
            raise _unlike(first, second, f"size: {x.shape[2]}x{x.shape[1]} and {y.shape[2]}x{y.shape[1]}")
        equal = torch.equal(x, y)
        psnrs.append(metrics.psnr(x, y, first.peak))
        ssims.append(1.0 if equal else metrics.ssim(x, y, first.peak))
        same, shown["last"] = same and equal, (i, x, y)
        shown.setdefault("first", shown["last"])
        if psnrs[-1] < lowest:
            lowest, shown["worst"] = psnrs[-1], shown["last"]
    if not psnrs:
        raise H3QError(f"{first.path} has no frames. Give a clip that plays.")
    if picture:
        parts = (sound.tensor_split(len(psnrs), dim=1) for sound in sounds)
        snrs = [metrics.snr(x, y) for x, y in zip(*parts, strict=True)] if sounds[0].numel() else []
        with atomic_write(picture, force=force) as partial:
            draw(first, second, shown, psnrs, snrs).save(partial, "PNG")
    audio = None if not sounds[0].numel() else math.inf if torch.equal(*sounds) else metrics.snr(*sounds)
    return Comparison(math.inf if same else fmean(psnrs), math.inf if same else lowest, fmean(ssims), audio, psnrs)


def _sounds(a: Signal, b: Signal) -> tuple[Tensor, Tensor]:
    """The shorter is padded with silence."""
    if a.kind != b.kind:
        raise H3QError(f"{a.path} is {a.kind} and {b.path} is {b.kind}. `h3q decode` makes a clip from latents.")
    if (len(a.sound), a.sample_rate) != (len(b.sound), b.sample_rate):
        kinds = (f"{len(x.sound)} channels at {x.sample_rate} Hz" if x.sample_rate else "none" for x in (a, b))
        raise _unlike(a, b, f"sound: {' and '.join(kinds)}")
    length = max(a.sound.shape[1], b.sound.shape[1])
    return F.pad(a.sound, (0, length - a.sound.shape[1])), F.pad(b.sound, (0, length - b.sound.shape[1]))


def _unlike(a: Signal, b: Signal, how: str) -> H3QError:
    return H3QError(f"{a.path} and {b.path} differ in {how}. Compare two runs of the same request.")
