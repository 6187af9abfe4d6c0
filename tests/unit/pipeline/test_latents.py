"""The latents file."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import h3q
from h3q import spec
from h3q.pipeline.latents import load_latents, save_latents
from h3q.sampling.latents import Latents
from h3q.sampling.samplers import SamplerState
from support.files import edited, metadata_of
from support.sources import DATA


def random_latents(frames):
    video_length, audio_length = spec.latent_lengths(frames)
    return Latents(torch.randn(1, 3, video_length, 2, 2), torch.randn(2, 2, audio_length))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("latents") / "a.latents.safetensors"
    state = SamplerState(random_latents(5), 2, torch.Generator().get_state(), random_latents(5))
    save_latents(path, state, {"frames": 5, "steps": 3, "prompt": "A fox."})
    return path, state


def test_the_samplers_state_comes_back(saved):
    path, state = saved
    loaded = load_latents(path).state
    assert loaded.steps_done == 2
    assert torch.equal(loaded.rng_state, state.rng_state)
    assert torch.equal(loaded.latents.video, state.latents.video)
    assert torch.equal(loaded.last_denoised.audio, state.last_denoised.audio)


def test_the_longest_clip_comes_back(tmp_path):
    frames = spec.round_frames_up(7200)
    save_latents(tmp_path / "a", SamplerState(random_latents(frames), 1), {"frames": frames, "steps": 1})
    assert load_latents(tmp_path / "a").settings["frames"] == frames


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_any_flipped_bit_is_refused_or_harmless(saved, place, bit):
    """Only the header's padding can change without harm."""
    path, state = saved
    data = bytearray(path.read_bytes())
    data[int(place * len(data))] ^= 1 << bit
    (damaged := path.with_name("damaged.safetensors")).write_bytes(data)
    try:
        loaded = load_latents(damaged)
    except h3q.H3QError as refusal:
        assert damaged.name in str(refusal)
    else:
        assert loaded.settings == {"frames": 5, "steps": 3, "prompt": "A fox."}
        assert torch.equal(loaded.latents.video, state.latents.video)
        assert torch.equal(loaded.state.rng_state, state.rng_state)


@given(
    st.sampled_from(["version", "steps_done", "settings", "frames", "steps"]), st.from_type(int | float | str | None)
)
def test_a_changed_record_of_version_1_loads_or_is_refused(tmp_path_factory, key, value):
    source = DATA / "version1.latents.safetensors"
    path = tmp_path_factory.getbasetemp() / "changed.safetensors"
    record = json.loads(metadata_of(source)["h3q_latents"])
    (record if key in record else record["settings"])[key] = value
    try:
        loaded = load_latents(edited(source, path, metadata={"h3q_latents": json.dumps(record)}))
    except h3q.H3QError as refusal:
        assert path.name in str(refusal)
    else:
        assert (loaded.state.steps_done, loaded.settings["frames"]) == (1, 22)
