"""The audio VAE, which treats the left and the right side as a batch of two."""

from collections.abc import Sequence

import torch
from torch import Tensor

from h3q.models.component import Component
from h3q.models.vae import denormalized, normalized, repeatable_convolutions

ENCODER = ("encoder", "pre_block", "mean_proj", "logs_proj")
DECODER = ("dec_in_proj", "decoder")

_WEIGHT_COPIES = 2  # weight norm keeps a product beside each weight
_STEREO_FP32_BYTES = 2 * 4
# Activations of the widest size that are alive at once, measured.
_ENCODER_COPIES = 8
_DECODER_COPIES = 12


@torch.no_grad()
def encode_audio(vae: Component, clips: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return the ``[2, channels, length]`` latents of each ``[2, samples]``, on the CPU."""
    if not clips:
        return []
    with vae.loaded(device, *ENCODER) as model, repeatable_convolutions():
        posteriors = [model.encode(samples.to(device)[:, None], return_dict=False)[0] for samples in clips]
        return [vae.require_finite(normalized(posterior.mode().cpu(), model)) for posterior in posteriors]


@torch.no_grad()
def decode_audio(vae: Component, latents: Tensor, device: torch.device) -> Tensor:
    """Return ``[2, samples]`` on the CPU."""
    with vae.loaded(device, *DECODER) as model, repeatable_convolutions():
        samples = model.decode(denormalized(latents.to(device), model), return_dict=False)[0]
    return vae.require_finite(samples)[:, 0].cpu()


def encoding_bytes(vae: Component, samples: int) -> int:
    """Return the VRAM of the encoder's weights and activations."""
    widest = samples * vae.model.config.encoder_dim * _STEREO_FP32_BYTES
    return int(_WEIGHT_COPIES * vae.layer_spec(*ENCODER).nbytes + _ENCODER_COPIES * widest)


def decoding_bytes(vae: Component, seconds: float) -> int:
    """Return the VRAM of the decoder's weights and activations."""
    config = vae.model.config
    last_channels = config.decoder_dim >> len(config.decoder_rates)
    widest = seconds * config.sampling_rate * last_channels * _STEREO_FP32_BYTES
    return int(_WEIGHT_COPIES * vae.layer_spec(*DECODER).nbytes + _DECODER_COPIES * widest)
