"""The latent upscaler: 3D convolutions at the old size, a bilinear resize, and more of them at the new size.

Each GroupNorm spans the whole clip, so two whole activations exist at once. Everything else works on a few frames at a
time. Activations are ``[frames, height, width, channels]``.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3q import spec
from h3q.arithmetic import FP32_BYTES
from h3q.errors import H3QError
from h3q.kernels.elementwise import chunk_slices
from h3q.models.component import Component
from h3q.models.vae import repeatable_convolutions
from h3q.runtime.memory import MemorySize

NORM_GROUPS = 32

_EMBEDDING_WIDTH = 64
_CHUNK_FRAMES = 4  # fixed, since a convolution's bits may depend on its input's shape
_CHUNK_COPIES = 4  # of a chunk with its neighbours, in FP32: more than any step holds, with room for cuDNN


class _Affine(NamedTuple):
    """A GroupNorm whose statistics are known: one FP32 gain and shift for each channel."""

    gain: Tensor
    shift: Tensor


class ResidualBlock(nn.Module):
    """Two convolutions. The scale factor modulates the norm between them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # The dictionaries' keys are the published file's.
        self.in_layers = nn.ModuleDict({"0": nn.GroupNorm(NORM_GROUPS, channels), "2": _conv(channels, channels)})
        self.emb_layers = nn.ModuleDict({"1": nn.Linear(_EMBEDDING_WIDTH, 2 * channels)})
        self.out_norm = nn.GroupNorm(NORM_GROUPS, channels)
        self.out_layers = nn.ModuleDict({"2": _conv(channels, channels)})

    def update_(self, x: Tensor, scratch: Tensor, embedding: Tensor) -> None:
        """Add the block's result to ``x``. ``scratch`` is as large, and is overwritten."""
        for frames, result in _convolved(x, _measured(self.in_layers["0"], x), self.in_layers["2"]):
            scratch[frames] = result
        scale, shift = self.emb_layers["1"](F.silu(embedding)).chunk(2)
        norm = _measured(self.out_norm, scratch)
        modulated = _Affine(norm.gain * (1 + scale), norm.shift * (1 + scale) + shift)
        for frames, result in _convolved(scratch, modulated, self.out_layers["2"]):
            x[frames] += result.to(x.device)


class TemporalBlock(nn.Module):
    """A convolution along time for each channel, then one across the channels."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.taps = taps
        self.norm = nn.GroupNorm(NORM_GROUPS, channels)
        self.dwconv = nn.Conv3d(channels, channels, (taps, 1, 1), groups=channels)
        self.pwconv = nn.Conv3d(channels, channels, 1)

    def update_(self, x: Tensor, scratch: Tensor, embedding: Tensor) -> None:
        """Add the block's result to ``x``. ``scratch`` is as large, and is overwritten."""
        assert self.dwconv.bias is not None
        # Written as a sum, since PyTorch's depthwise convolution is slow with the channels last.
        tap_weights = self.dwconv.weight.flatten(1).T.float()
        for frames, window in _windows(x, _measured(self.norm, x), reach=self.taps // 2):
            count = frames.stop - frames.start
            total = self.dwconv.bias.float().repeat(count, *window.shape[1:3], 1)
            for tap, weight in enumerate(tap_weights):
                total.addcmul_(window[tap : tap + count], weight)
            scratch[frames] = F.linear(total.to(x.dtype), self.pwconv.weight.flatten(1), self.pwconv.bias)
        x += scratch


class Upscaler(nn.Module):
    """Resizes normalized video latents in space.

    Args:
        latent_statistics: the video VAE's mean and deviation for each channel.
        in_taps, out_taps: for each block before and after the resize, a temporal one's taps, or 0 for a residual one.
    """

    def __init__(
        self,
        latent_statistics: tuple[Sequence[float], Sequence[float]],
        channels: int,
        in_taps: Sequence[int],
        out_taps: Sequence[int],
    ) -> None:
        super().__init__()
        self.latent_statistics = latent_statistics
        self.latent_channels = len(latent_statistics[0])
        self.channels = channels
        self.block_count = len(in_taps) + len(out_taps)
        self.reach = max(3, *in_taps, *out_taps) // 2  # frames that a convolution sees on each side

        def blocks(all_taps: Sequence[int]) -> nn.ModuleList:
            return nn.ModuleList(
                TemporalBlock(channels, taps) if taps else ResidualBlock(channels) for taps in all_taps
            )

        self.conv_in = _conv(self.latent_channels, channels)
        self.embed = nn.Sequential(
            nn.Linear(1, _EMBEDDING_WIDTH), nn.SiLU(), nn.Linear(_EMBEDDING_WIDTH, _EMBEDDING_WIDTH)
        )
        self.in_blocks = blocks(in_taps)
        self.out_blocks = blocks(out_taps)
        self.norm_out = nn.GroupNorm(NORM_GROUPS, channels)
        self.conv_out = _conv(channels, self.latent_channels)

    def forward(
        self, latents: Tensor, size: tuple[int, int], home: torch.device, on_block: Callable[[], None]
    ) -> Tensor:
        """Return ``[frames, *size, channels]`` for latents in that layout. Whole activations wait on ``home``."""
        weight = self.conv_in.weight
        length, height, width, _ = latents.shape
        mean_scale = (size[0] / height + size[1] / width) / 2
        embedding = self.embed(torch.tensor([mean_scale - 1], device=weight.device))
        # The network was trained on latents that were normalized twice.
        mean, std = (torch.tensor(values, device=weight.device) for values in self.latent_statistics)
        inputs = ((latents.to(weight.device) - mean) / std).to(weight.dtype)
        inputs = F.pad(inputs, (0, 0, 0, 0, 0, 0, 1, 1))

        x = torch.empty((length, height, width, self.channels), dtype=weight.dtype, device=home)
        for frames in chunk_slices(length, _CHUNK_FRAMES):
            x[frames] = _convolve(inputs[frames.start : frames.stop + 2], self.conv_in)
        _run_blocks_(x, self.in_blocks, embedding, on_block)
        x = _resized(x, size, weight.device)
        _run_blocks_(x, self.out_blocks, embedding, on_block)
        chunks = _convolved(x, _measured(self.norm_out, x), self.conv_out)
        return torch.cat([(result.float() * std + mean).cpu() for _, result in chunks])


def check_sizes(height: int, width: int, new_height: int, new_width: int) -> None:
    """Refuse a change of size, in pixels, that the upscaler wasn't trained for."""
    most = spec.MAX_UPSCALE
    if not (height <= new_height <= most * height and width <= new_width <= most * width):
        raise H3QError(
            f"the upscaler can't turn {width}x{height} into {new_width}x{new_height}. "
            f"Give a size whose sides are each 1 to {most} times the clip's."
        )


@torch.no_grad()
def upscale_latents(
    upscaler: Component,
    latents: Tensor,
    height: int,
    width: int,
    device: torch.device,
    *,
    offload: bool = False,
    on_block: Callable[[], None] = lambda: None,
) -> Tensor:
    """Return normalized ``[1, channels, frames, rows, columns]`` latents for a frame of so many pixels, on the CPU.

    ``offload`` keeps the two whole activations in host memory, which changes no bit. ``on_block`` is called before
    each block, and may raise to cancel.
    """
    old_height, old_width = (side * spec.PIXELS_PER_LATENT for side in latents.shape[-2:])
    check_sizes(old_height, old_width, height, width)
    if latents.shape[1] != upscaler.model.latent_channels:
        raise H3QError(
            f"{upscaler.path} takes {upscaler.model.latent_channels} channels, but the latents have "
            f"{latents.shape[1]}. Use latents from H3."
        )
    if (height, width) == (old_height, old_width):
        return latents.float().cpu()
    size = height // spec.PIXELS_PER_LATENT, width // spec.PIXELS_PER_LATENT
    home = torch.device("cpu") if offload else device
    with upscaler.loaded(device, *_parts(upscaler)) as model, repeatable_convolutions():
        result: Tensor = model(latents[0].float().permute(1, 2, 3, 0), size, home, on_block)
    return upscaler.require_finite(result.permute(3, 0, 1, 2).contiguous()[None])


def peak_memory(
    upscaler: Component, frames: int, height: int, width: int, device: torch.device, *, offload: bool = False
) -> MemorySize:
    """Return the VRAM and RAM, weights included, that upscaling a clip to so many frames and pixels takes."""
    model = upscaler.model
    length, _ = spec.latent_lengths(frames)
    area = height * width // spec.PIXELS_PER_LATENT**2
    whole_activations = 2 * length * area * model.channels * upscaler.dtype("conv_in").itemsize
    chunks = _CHUNK_COPIES * (_CHUNK_FRAMES + 2 * model.reach) * area * model.channels * FP32_BYTES
    latents = 3 * length * area * model.latent_channels * FP32_BYTES
    weights = upscaler.layer_spec(*_parts(upscaler))
    # While they load, the weights exist both as they are stored and as they run.
    on_device = weights.nbytes + max(weights.stored_bytes if weights.converts else 0, chunks + latents)
    if offload and device.type == "cuda":
        return MemorySize(on_device, whole_activations + latents)
    return MemorySize(on_device + whole_activations, latents if device.type == "cuda" else 0)


def _parts(upscaler: Component) -> list[str]:
    return [name for name, _ in upscaler.model.named_children()]


def _conv(inputs: int, outputs: int) -> nn.Conv3d:
    """Return a convolution that pads in space only. Its caller supplies the neighbouring frames."""
    return nn.Conv3d(inputs, outputs, 3, padding=(0, 1, 1))


def _run_blocks_(x: Tensor, blocks: nn.ModuleList, embedding: Tensor, on_block: Callable[[], None]) -> None:
    scratch = torch.empty_like(x)
    for block in blocks:
        assert isinstance(block, ResidualBlock | TemporalBlock)
        on_block()
        block.update_(x, scratch, embedding)


def _measured(norm: nn.Module, x: Tensor) -> _Affine:
    """Return what a GroupNorm does to each channel, given the statistics of all of ``x``."""
    assert isinstance(norm, nn.GroupNorm)
    group_size = norm.num_channels // norm.num_groups
    by_frame = [
        torch.var_mean(frame.to(norm.weight.device).float().view(-1, norm.num_groups, group_size), (0, 2), correction=0)
        for frame in x
    ]
    variances, means = (torch.stack(values) for values in zip(*by_frame, strict=True))
    variance = variances.mean(0) + means.var(0, correction=0)
    gain = norm.weight * (variance + norm.eps).rsqrt().repeat_interleave(group_size)
    return _Affine(gain, norm.bias - gain * means.mean(0).repeat_interleave(group_size))


def _windows(x: Tensor, norm: _Affine, reach: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk of frames, and their SiLU after a norm, with ``reach`` frames or zeros on each side."""
    device = norm.gain.device
    for frames in chunk_slices(len(x), _CHUNK_FRAMES):
        start = frames.start - reach
        stop = frames.stop + reach
        present = x[max(start, 0) : stop].to(device)
        window = present.new_zeros((stop - start, *x.shape[1:]))
        first = max(-start, 0)
        window[first : first + len(present)] = F.silu(torch.addcmul(norm.shift, present, norm.gain), inplace=True)
        yield frames, window


def _convolved(x: Tensor, norm: _Affine, conv: nn.Module) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk of frames, and their result after a norm, SiLU and a convolution."""
    for frames, window in _windows(x, norm, reach=1):
        yield frames, _convolve(window, conv)


def _convolve(window: Tensor, conv: nn.Module) -> Tensor:
    result: Tensor = conv(window[None].permute(0, 4, 1, 2, 3))
    return result[0].permute(1, 2, 3, 0)


def _resized(x: Tensor, size: tuple[int, int], device: torch.device) -> Tensor:
    resized = x.new_empty((len(x), *size, x.shape[-1]))
    for frames in chunk_slices(len(x), _CHUNK_FRAMES):
        channels_first = x[frames].to(device).permute(0, 3, 1, 2)
        resized[frames] = F.interpolate(channels_first, size, mode="bilinear").permute(0, 2, 3, 1)
    return resized
