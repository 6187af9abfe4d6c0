"""The packed sequence and the schedules, against diffusers'."""

from types import SimpleNamespace

import pytest
import torch
from diffusers import MiniMaxH3Scheduler
from diffusers.modular_pipelines.minimax_h3 import before_denoise
from hypothesis import given
from hypothesis import strategies as st

from h3q.models.dit.segments import packed_segments
from h3q.sampling.latents import Latents, LatentShape, audio_to_rows, rows_to_latents, video_to_rows
from h3q.sampling.packing import EncodedCondition, pack, row_timesteps
from h3q.sampling.schedules import StreamPair, make_steps

SIDES = st.integers(1, 7).map(lambda tokens: 32 * tokens)
SHAPES = st.builds(LatentShape.of_clip, SIDES, SIDES, st.sampled_from([5, 22, 124, 362]), st.just(3), st.just(2))
TAGS = st.lists(st.sampled_from([0, 1]), min_size=1, max_size=9).map(torch.tensor)
CONSTANTS = (1, 2, 2), 2, 2, 0  # the patch, the audio's channels, and the audio's and video's tags


@st.composite
def references(draw):
    kind = draw(st.sampled_from(["image", "video", "video with audio", "audio"]))
    frames = 1 if kind == "image" else draw(st.sampled_from([7, 12, 37]))
    video = None if kind == "audio" else torch.empty(1, 3, frames, draw(SIDES) // 16, draw(SIDES) // 16)
    audio = torch.empty(2, 2, draw(st.integers(9, 300))) if "audio" in kind else None
    return kind.split()[0], EncodedCondition("reference", video, audio)


def sizes(shape):
    return shape.frames, shape.height, shape.width, shape.audio_length


def assert_same(sequence, expected):
    ours = [getattr(sequence, name) for name in ("position_ids", "token_tags")]
    ours += [sequence.video_indices, sequence.audio_indices, sequence.text_indices]
    assert all(torch.equal(a, b) for a, b in zip(ours, expected[:5], strict=True))
    step = make_steps(7, StreamPair(12, 3))[3]
    condition_timesteps = max(step.timesteps.video, 0.999), 1.0
    theirs = before_denoise.MiniMaxH3SetTimestepsStep.build_row_timesteps(
        *expected[2:4], *expected[5:], len(expected[4]), *step.timesteps, *condition_timesteps
    )
    assert all(torch.equal(a, b) for a, b in zip(row_timesteps(sequence, step), theirs, strict=True))


def read_back(sequence):
    return packed_segments(sequence.position_ids.float(), sequence.video_indices, sequence.audio_indices)


@given(TAGS, SHAPES, st.sampled_from([(), ("first",), ("last",), ("first", "last")]))
def test_keyframes(tags, shape, roles):
    keyframes = [EncodedCondition(role, torch.empty(1, 3, 1, shape.height, shape.width), None) for role in roles]
    sequence = pack(tags, keyframes, shape)
    build = before_denoise.MiniMaxH3PrepareLayoutStep.build_packed_sequence
    assert_same(sequence, build(tags, *sizes(shape), *CONSTANTS, roles))
    assert sequence.segments == read_back(sequence)


@given(TAGS, SHAPES, st.lists(references(), min_size=1, max_size=4))
def test_references(tags, shape, drawn):
    drawn = sorted(drawn, key=lambda pair: ["image", "video", "audio"].index(pair[0]))
    conditions = [condition for _, condition in drawn]
    kinds = [SimpleNamespace(kind=kind, has_audio=condition.audio is not None) for kind, condition in drawn]
    videos = [condition.video for condition in conditions if condition.video is not None]
    audios = [audio_to_rows(condition.audio) for condition in conditions if condition.audio is not None]
    sequence = pack(tags, conditions, shape)
    build = before_denoise.MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence
    assert_same(sequence, build(tags, kinds, videos, audios, *sizes(shape), *CONSTANTS))
    assert sequence.segments == read_back(sequence)


def test_rows_are_diffusers_patches_and_come_back():
    latents = Latents(torch.randn(1, 24, 7, 4, 6), torch.randn(2, 32, 37))
    assert torch.equal(video_to_rows(latents.video), before_denoise.patchify_video_latents(latents.video, (1, 2, 2)))
    again = rows_to_latents(video_to_rows(latents.video), audio_to_rows(latents.audio), latents.shape)
    assert torch.equal(again.video, latents.video)
    assert torch.equal(again.audio, latents.audio)


@pytest.mark.parametrize("count", [1, 7, 20, 1000])
@pytest.mark.parametrize("shift", [0.1, 3.0, 12.0, 100.0])
def test_schedules(count, shift):
    scheduler = MiniMaxH3Scheduler(shift=shift)
    scheduler.set_timesteps(count + 1)
    steps = make_steps(count, StreamPair(12.0, shift))
    assert [step.timesteps.audio for step in steps] == scheduler.timesteps.tolist()
    assert [step.next_sigmas.audio for step in steps] == scheduler.sigmas[1:].tolist()
