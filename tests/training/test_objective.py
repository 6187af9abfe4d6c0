"""The transformer is trained on what inference gives it, towards what inference expects."""

from types import SimpleNamespace

import pytest
import torch
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3AttnProcessor

from h3q.models.vae import PIXEL_MEAN, PIXEL_STD, normalized
from h3q.sampling import packing as inference
from h3q.sampling.latents import LatentShape, audio_to_rows, video_to_rows
from h3q.sampling.schedules import StreamPair, make_steps
from training import codes, flow, models, vae_losses, world
from training.packing import AUDIO_ROWS, VIDEO_ROWS, Task, pack
from training.text import Wording


def random_text(scenes, wording, images):
    return torch.randn(len(scenes), 10, models.TEXT_DIM), torch.ones(10, dtype=torch.long)


def packed_scenes(count, **task):
    scenes = world.draw_scenes(count)
    video = codes.video_code(world.render_video(scenes))
    return scenes, video, pack(scenes, video, Task(Wording(), **task), random_text)


@pytest.mark.parametrize("roles", [(), ("first",), ("first", "last"), ("reference",)])
def test_rows_positions_and_timesteps_are_those_of_h3q(roles, monkeypatch):
    task = {"reference": True} if "reference" in roles else {"keyframes": roles}
    scenes, video, packed = packed_scenes(1, **task)
    conditions = [inference.EncodedCondition(role, video[:, :, :1], None) for role in roles]
    shape = LatentShape.of_clip(world.SIZE, world.SIZE, world.FRAMES, 24, 32)
    expected = inference.pack(torch.ones(10), conditions, shape)
    for name in ("position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"):
        torch.testing.assert_close(getattr(packed, name), getattr(expected, name))
    assert torch.equal(packed.video[0, -VIDEO_ROWS:], video_to_rows(video))
    assert torch.equal(packed.audio[0], audio_to_rows(codes.audio_code(scenes).repeat(2, 1, 1)))

    with monkeypatch.context() as patch:  # halfway through the schedule, with no mask
        patch.setattr(torch, "rand", lambda *size: torch.full(size, 0.5 / 1.1))
        patch.setattr(torch, "randint", lambda high, size: torch.full(size, high - 1))
        noise = flow.draw_noise(packed)
    values, indices = inference.row_timesteps(expected, make_steps(2, StreamPair(12, 3))[1])
    torch.testing.assert_close(1 - noise.of_rows(slice(None)).flatten(), values[indices])


def test_a_denoiser_that_knows_the_scenes_has_no_loss():
    """A sampler takes ``x + (1 - timestep) * output`` for the clean latents."""
    _, _, packed = packed_scenes(24, keyframes=("last",), guide_clip=True)
    noise = flow.draw_noise(packed)
    assert {flow.MASKED_VIDEO, flow.MASKED_AUDIO} <= set(noise.levels.unique().tolist())

    def loss_with(sign):
        def oracle(video, audio, text, timestep, timestep_indices, video_indices, audio_indices, **_):
            sigmas = 1 - timestep[timestep_indices, None]

            def velocity(clean, noisy, sigma):
                return torch.where(sigma > 0.002, sign * (clean.flatten(0, 1) - noisy) / sigma, 0)

            return SimpleNamespace(
                sample=velocity(packed.video, video, sigmas[video_indices]),
                audio_sample=velocity(packed.audio, audio, sigmas[audio_indices]),
            )

        oracle.set_attn_processor = lambda processor: None
        return flow.flow_loss(oracle, packed, noise)

    assert loss_with(1) < 1e-3  # what is left is from the kept rows, whose outputs no sampler uses
    assert loss_with(-1) > 1


@torch.no_grad()
def test_scenes_end_to_end_give_what_each_gives_alone():
    transformer = models.make_transformer()
    _, _, packed = packed_scenes(2, guide_frame=9)
    noise = flow.draw_noise(packed)
    video, audio = flow.predict(transformer, packed, noise, packed.video, packed.audio, packed.text)

    transformer.set_attn_processor(MiniMaxH3AttnProcessor())
    streams = packed.video[1:], packed.audio[1:], packed.text[1:]
    layout = packed.token_tags, packed.position_ids, packed.video_indices, packed.audio_indices, packed.text_indices
    alone = transformer(*streams, 1 - noise.sigmas[1], noise.levels[1], *layout)
    torch.testing.assert_close(video[1:], alone.sample)
    torch.testing.assert_close(audio[1:], alone.audio_sample)


def test_guides_lie_on_what_they_show():
    """Frame 17 starts a chunk, so as an image it has the latents that it has in the clip."""
    for task in ({"guide_frame": 17}, {"guide_clip": True, "reference": True}):
        _, _, packed = packed_scenes(1, **task)
        first_guide_row = int(packed.video_indices[-1]) + 1
        for rows, indices, generated in (
            (packed.video[0], packed.video_indices, VIDEO_ROWS),
            (packed.audio[0], packed.audio_indices, AUDIO_ROWS),
        ):
            is_guide = indices >= first_guide_row
            positions = packed.position_ids[indices]
            distances, twins = torch.cdist(positions[is_guide], positions[-generated:]).min(1)
            assert (distances < 1e-4).all()
            assert torch.equal(rows[is_guide], rows[-generated:][twins])
        assert len(packed.position_ids) > first_guide_row


@torch.no_grad()
def test_the_video_encoder_starts_near_the_code_as_h3q_scales_it():
    vae = models.make_video_vae()
    pixels = world.render_video(world.draw_scenes(1), torch.arange(22))[..., 16:80:2, 16:80:2]
    mean, std = (torch.tensor(values).view(3, 1, 1, 1) for values in (PIXEL_MEAN, PIXEL_STD))
    latents = vae.encode((pixels - mean) / std).latent_dist.sample()
    code = codes.video_code(pixels)
    assert (normalized(latents, vae) - code).norm() < 0.1 * code.norm()
    torch.testing.assert_close(normalized(vae_losses.denormalize(code, vae), vae), code)
