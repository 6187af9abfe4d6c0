"""A rough look at video latents without the VAE: a linear map from their channels to RGB, at 1/16 of the size."""

import torch
from torch import Tensor

# ComfyUI's map, in thousandths. It gives each colour from -1 to 1.
_WEIGHTS = (
    (-19, 150, 27, -1, -49, 12, 62, 35, -17, 532, -25, -33, 23, -84, -19, 21, -8, -13, 0, 105, 17, -14, -34, 4),
    (24, 137, -50, -165, 14, 14, 61, 87, 3, 549, -40, -29, 20, -38, 10, 11, -12, -3, 2, 100, 15, -17, -10, 17),
    (-18, 129, -209, -323, -74, -7, 110, 110, 35, 624, -34, -17, 51, -21, 61, -31, -26, 6, -11, 132, 10, -19, -20, 27),
)
_BIASES = (57, -22, -71)


def preview_frames(video: Tensor) -> Tensor | None:
    """Return ``[latent frames, height / 16, width / 16, 3]`` bytes on the CPU; None for another VAE's channels."""
    cells = video[0].permute(1, 2, 3, 0)
    if cells.shape[-1] != len(_WEIGHTS[0]):
        return None
    colors = (cells @ cells.new_tensor(_WEIGHTS).T + cells.new_tensor(_BIASES)) / 1000
    return ((colors.nan_to_num() + 1) * 127.5).clamp(0, 255).round().to("cpu", torch.uint8)
