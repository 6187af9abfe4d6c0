"""Running the video decoder by itself."""

import torch

from h3q.models import video_decoder
from h3q.runtime.distributed import ParallelGroup
from h3q.runtime.offload import LayerOffloader, Placement


def decoded(video_vae, latents, frames, device="cpu", placement=(0, 0), tiles_at_once=1):
    """Return the frames that h3q decodes from some latents."""
    blocks = LayerOffloader(
        video_decoder.block_specs(video_vae), torch.empty(0, device=device).device, Placement(*placement)
    )
    return torch.cat(
        list(video_decoder.decode_video(video_vae, blocks, latents, frames, tiles_at_once, ParallelGroup()))
    )
