"""A batch of scenes as the clean rows of H3's sequence, laid out by diffusers."""

from dataclasses import dataclass, replace

import torch
from diffusers.modular_pipelines.minimax_h3 import before_denoise
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MINIMAX_H3_AUDIO_TAG, MINIMAX_H3_VIDEO_TAG
from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference
from PIL import Image
from torch import Tensor

from training import codes, world
from training.text import TextStates, Wording

PATCH = (1, 2, 2)
LATENT_SIDE = world.SIZE // 16
LATENT_FRAMES = world.FRAMES // codes.CHUNK_FRAMES * codes.CHUNK_LATENTS + 2
FRAME_ROWS = (LATENT_SIDE // 2) ** 2
VIDEO_ROWS = LATENT_FRAMES * FRAME_ROWS
AUDIO_ROWS = 2 * codes.AUDIO_LENGTH
FRAME_TIME = 5 / 3  # in positions, whose unit is an audio latent

_GUIDE_LATENT_FRAMES = 7  # 22 frames
_GUIDE_AUDIO_LENGTH = 37
_GEOMETRY = {
    "num_latent_frames": LATENT_FRAMES,
    "latent_height": LATENT_SIDE,
    "latent_width": LATENT_SIDE,
    "num_audio_latents": codes.AUDIO_LENGTH,
    "patch_size": PATCH,
    "audio_channels": 2,
    "audio_tag": MINIMAX_H3_AUDIO_TAG,
    "video_tag": MINIMAX_H3_VIDEO_TAG,
}
_AN_IMAGE = MiniMaxH3ImageReference(Image.new("RGB", (world.SIZE, world.SIZE)))  # diffusers' layout reads only its kind


@dataclass(frozen=True)
class Task:
    """What the scenes of a batch are conditioned on. Keyframes and a reference exclude each other."""

    wording: Wording
    keyframes: tuple[str, ...] = ()  # "first", "last" or both
    reference: bool = False
    guide_frame: int | None = None  # an image of that frame
    guide_clip: bool = False  # the first 22 frames and their audio


@dataclass(frozen=True)
class Packed:
    """Scenes that share a layout, which stays on the CPU. In each stream, the generated rows come last."""

    video: Tensor  # [scenes, rows, 96]
    audio: Tensor  # [scenes, rows, 32]
    text: Tensor  # [scenes, tokens, width]
    position_ids: Tensor
    token_tags: Tensor
    video_indices: Tensor
    audio_indices: Tensor
    text_indices: Tensor


def pack(scenes: world.Scenes, video: Tensor, task: Task, text_states: TextStates) -> Packed:
    """Pack scenes for a task. ``video`` is their latents."""
    images = [_image(scenes, 0 if anchor == "first" else world.FRAMES - 1) for anchor in task.keyframes]
    if task.reference:
        images = [_image(world.draw_lookalikes(scenes), int(torch.randint(world.FRAMES, ())))]
    text, tags = text_states(scenes, task.wording, len(images))
    if task.reference:
        build = before_denoise.MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence
        layout = build(tags, [_AN_IMAGE], images, [], **_GEOMETRY)
    else:
        build = before_denoise.MiniMaxH3PrepareLayoutStep.build_packed_sequence
        layout = build(tags, keyframe_anchors=task.keyframes, **_GEOMETRY)

    video_rows = torch.cat([_rows(latents) for latents in (*images, video)], dim=1)
    audio_rows = codes.audio_code(scenes).mT.repeat(1, 2, 1)
    packed = Packed(video_rows, audio_rows, text, *layout[:5])

    generated = packed.video_indices[-VIDEO_ROWS:]
    if task.guide_frame is not None:
        positions = packed.position_ids[generated[:FRAME_ROWS]]
        positions[:, 0] += FRAME_TIME * task.guide_frame
        packed = _with_guide(packed, "video", _rows(_image(scenes, task.guide_frame)), positions)
    if task.guide_clip:
        positions = packed.position_ids[generated[: _GUIDE_LATENT_FRAMES * FRAME_ROWS]]
        packed = _with_guide(packed, "video", _rows(video[:, :, :_GUIDE_LATENT_FRAMES]), positions)
        early = torch.arange(AUDIO_ROWS).view(2, -1)[:, :_GUIDE_AUDIO_LENGTH].flatten()
        packed = _with_guide(packed, "audio", audio_rows[:, early], packed.position_ids[packed.audio_indices[early]])
    return packed


def _with_guide(packed: Packed, stream: str, rows: Tensor, positions: Tensor) -> Packed:
    """Add a guide's rows, which diffusers has no layout for. Only their positions matter, so they end the sequence."""
    tag = MINIMAX_H3_VIDEO_TAG if stream == "video" else MINIMAX_H3_AUDIO_TAG
    indices = len(packed.position_ids) + torch.arange(len(positions))
    changes = {
        stream: torch.cat([rows, getattr(packed, stream)], dim=1),
        f"{stream}_indices": torch.cat([indices, getattr(packed, f"{stream}_indices")]),
        "position_ids": torch.cat([packed.position_ids, positions]),
        "token_tags": torch.cat([packed.token_tags, torch.full_like(indices, tag)]),
    }
    return replace(packed, **changes)


def _image(scenes: world.Scenes, frame: int) -> Tensor:
    return codes.chunk_code(world.render_video(scenes, torch.full((1,), frame, device=scenes.device)))


def _rows(latents: Tensor) -> Tensor:
    return before_denoise.patchify_video_latents(latents, PATCH).unflatten(0, (len(latents), -1))
