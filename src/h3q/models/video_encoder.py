"""Running the video VAE's encoder, for keyframes, references and sources. It holds 17 frames at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.arithmetic import FP32_BYTES
from h3q.models.component import Component
from h3q.models.tiles import TILE_SIZE, Tiling
from h3q.models.vae import normalized, pixel_statistics, repeatable_convolutions

Video = Tensor | Iterable[Tensor]  # [frames, height, width, 3] bytes, whole or in pieces of any lengths

ENCODER = ("encoder", "quant_conv")
_POSTERIOR_SEED = 42  # H3's own, whatever the request's seed is
_LOG_VARIANCE_RANGE = (-30, 20)


@torch.no_grad()
def encode_videos(
    vae: Component,
    videos: Sequence[Video],
    device: torch.device,
    on_frames: Callable[[int], None] = lambda count: None,
) -> list[Tensor]:
    """Return the latents of each video, on the CPU. An image is a video of one frame.

    A video that comes in pieces is read once, as it is needed. ``on_frames`` is given the number of frames in each
    chunk, once that is encoded.
    """
    latents: list[Tensor] = []
    if not videos:
        return latents
    with vae.loaded(device, *ENCODER) as model, repeatable_convolutions():
        config = model.config
        for video in videos:
            moments: list[Tensor] = []
            is_image = False
            for frames in _chunks(video, config.clip_length):
                is_image = len(frames) == 1 and not moments
                moments.append(encode_chunk(model, frames.to(device), 1 if is_image else config.clip_length))
                on_frames(len(frames))
            padding = 0 if is_image else config.token_drop  # the latents that stand for the last chunk's padding
            generator = torch.Generator().manual_seed(_POSTERIOR_SEED)
            latents.append(vae.require_finite(sample_posterior(vae, moments, padding, generator)))
    return latents


def _chunks(video: Video, length: int) -> Iterator[Tensor]:
    """Yield a video's frames so many at a time, and then any that are left."""
    waiting: list[Tensor] = []
    missing = length
    for piece in [video] if isinstance(video, Tensor) else video:
        while len(piece) >= missing:
            yield torch.cat([*waiting, piece[:missing]])
            piece = piece[missing:]
            waiting.clear()
            missing = length
        if len(piece):
            waiting.append(piece.clone())  # the source may fill the same buffer again
            missing -= len(piece)
    if waiting:
        yield torch.cat(waiting)


def encode_chunk(model: Any, frames: Tensor, length: int) -> Tensor:
    """Return the posterior's means and log variances for frames, padded to ``length`` by repeating the last."""
    ratio = model.spatial_compression_ratio
    tiling = Tiling.of(frames.shape[1] // ratio, frames.shape[2] // ratio, ratio)
    mean, std = pixel_statistics(frames.device)
    padded = torch.arange(length, device=frames.device).clamp(max=len(frames) - 1)
    tiles = []
    for rows, columns in tiling.scaled(ratio).tiles:
        pixels = frames[padded, rows, columns].float().div_(255).sub_(mean).div_(std)
        tiles.append(model.quant_conv(_run_encoder(model.encoder, pixels.permute(3, 0, 1, 2)[None])))
    return tiling.stitch(tiles).cpu()


def _run_encoder(encoder: Any, pixels: Tensor) -> Tensor:
    """Call the layers of diffusers' encoder in its order, which gives its bits.

    Its own ``forward`` keeps two activations of 0.5 GiB alive for longer than they are needed.
    """
    x: Tensor = encoder.conv_in(pixels)
    for level in encoder.down_blocks:
        for block in level.resnets:
            x = _run_residual_block(block, x)
        for downsampler in level.downsamplers or ():
            x = downsampler(x)
    moments: Tensor = encoder.conv_out(F.silu(encoder.norm_out(x)))
    return moments


def _run_residual_block(block: Any, x: Tensor) -> Tensor:
    hidden = x
    for norm, conv in ((block.norm1, block.conv1), (block.norm2, block.conv2)):
        # Each line frees the last one's result. The convolution's own padding would keep its input alive.
        hidden = F.silu(norm(hidden), inplace=True)
        hidden = F.pad(hidden, (conv.spatial_padding,) * 4 + (0, 0), mode=conv.spatial_padding_mode)
        hidden = F.pad(hidden, (0, 0, 0, 0, conv.temporal_padding, 0))
        hidden = F.conv3d(hidden, conv.weight, conv.bias)
    hidden += x if block.conv_shortcut is None else block.conv_shortcut(x)
    return hidden


def sample_posterior(vae: Component, moments: list[Tensor], padding: int, generator: torch.Generator) -> Tensor:
    """Return normalized latents drawn from the chunks' posteriors, without the last ``padding`` latent frames."""
    batch, _, chunk_length, height, width = moments[0].shape
    shape = (batch, vae.config.latent_channels, len(moments) * chunk_length - padding, height, width)
    latents = torch.randn(shape, generator=generator, device="cpu")
    for noise, chunk in zip(latents.split(chunk_length, dim=2), moments, strict=False):
        mean, log_variance = chunk[:, :, : noise.shape[2]].chunk(2, dim=1)
        sample = mean + torch.exp(0.5 * log_variance.clamp(*_LOG_VARIANCE_RANGE)) * noise
        noise.copy_(normalized(sample.half().float(), vae))  # H3 was trained on FP16 samples
    return latents


def work_bytes(vae: Component, frames: int, pixels: int) -> int:
    """Return the VRAM of the encoder's weights and activations, for a chunk of so many frames and pixels in all."""
    frame_activation = TILE_SIZE**2 * vae.config.block_out_channels[0] * FP32_BYTES
    # A block's input; a convolution's input, with two more frames, and its output; and cuDNN's copies of those two.
    activations = 5 * frames + 6
    chunk = 4 * pixels  # its three bytes a pixel, and its tiles' results
    return int(vae.layer_spec(*ENCODER).nbytes + activations * frame_activation + chunk)
