"""From options to a request: defaults, presets, and bad values."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import h3q
from h3q import config
from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.recipe import Recipe
from h3q.checkpoint.source import Checkpoint
from h3q.option_types import LoraFile, parse_loras
from h3q.options import named_files, options_of, updated
from h3q.pipeline.call import Call
from h3q.pipeline.request import make_request
from h3q.pipeline.timeline import choose_frames

EIGHT_STEPS = Recipe("FastH3", tuple(1 - i / 8 for i in range(9)), 10.0)


def request_for(recipe=None, **options):
    kinds = config.ClipConfig, config.SamplingConfig, config.MediaConfig, config.OutputConfig
    configs = [updated(kind(), options) for kind in (*kinds, config.AdapterConfig, config.ShortcutConfig)]
    checkpoint = Checkpoint(Path("h3.safetensors"), Architecture(), {})
    return make_request(Call(("x",), Path("a.mp4"), *configs), (64, 64, 5), checkpoint, recipe)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("res_multistep", 20, "match")),
        ({"preset": "reference"}, ("euler", 50, "original")),
        ({"preset": "reference", "steps": 7, "sampler": "lcm", "ref_size": "512"}, ("lcm", 7, 512)),
        ({"preset": "reference", "sigmas": [1, 0.5]}, ("euler", 2, "original")),
        ({"sigmas": [1, 0.5, 0]}, ("euler", 2, "match")),
        ({"cache": 0.04}, ("euler", 20, "match")),
        ({"cache": 0}, ("res_multistep", 20, "match")),
        ({"cache": 0.04, "sampler": "res_multistep"}, ("res_multistep", 20, "match")),
        ({"recipe": EIGHT_STEPS}, ("euler", 8, "match")),
        ({"recipe": EIGHT_STEPS, "preset": "reference"}, ("euler", 8, "original")),
    ],
    ids=str,
)
def test_defaults_and_presets(options, expected):
    request = request_for(**options)
    assert (request.sampler, request.steps, request.ref_size) == expected


def test_the_audio_shift_moves_only_the_audios_sigmas():
    for options in ({"steps": 2}, {"sigmas": [1, 12 / 13, 0]}):
        second = request_for(audio_shift=5, **options).schedule()[1]
        assert second.sigmas == pytest.approx((12 / 13, 5 / 6))


@pytest.mark.parametrize("option", [{"sampler": "res_multistep"}, {"audio_shift": 5}], ids=str)
def test_a_few_step_model_refuses_another_sampler_or_shift(option):
    with pytest.raises(h3q.H3QError, match=r"h3\.safetensors .* was trained"):
        request_for(EIGHT_STEPS, **option)


@pytest.mark.parametrize(("seconds", "frames"), [(0.01, 5), (22 / 24, 22), (1, 39), (5, 124), (15, 362), (300, 7213)])
def test_seconds_round_up_to_the_frame_grid(seconds, frames):
    assert choose_frames(updated(config.ClipConfig(), {"seconds": seconds})) == frames


def test_numpy_numbers_and_single_values_count():
    clip = updated(config.ClipConfig(), {"seed": np.int64(7), "width": np.int32(64), "seconds": np.float32(2)})
    assert clip == config.ClipConfig(width=64, seconds=2.0, seed=(7,))
    assert type(clip.seed[0]) is int
    assert updated(config.ClipConfig(), {"seed": np.arange(2)}).seed == (0, 1)
    assert updated(config.AdapterConfig(), {"loras": ("a", 0.5)}).loras == (LoraFile(Path("a"), 0.5),)


def test_home_is_expanded_in_every_path(monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    media = updated(config.MediaConfig(), {"init_img": "~/a", "ref_videos": "~/b", "ref_audios": ["~/c"]})
    assert [file.path for file in named_files(media)] == [tmp_path / name for name in "abc"]
    assert updated(config.ModelConfig(), {"model": "~/d"}).model == tmp_path / "d"
    assert parse_loras(["~/e:0.5:8"]) == [LoraFile(tmp_path / "e", 0.5, 8)]


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=2),
    lambda items: st.lists(items, max_size=3),
    max_leaves=4,
)


@given(JUNK)
def test_any_value_of_any_option_is_taken_or_refused_in_one_line(value):
    for kind in config.GENERATE_CONFIGS:
        for name in options_of(kind):
            try:
                result = updated(kind(), {name: value})
            except h3q.H3QError as refusal:
                assert "\n" not in str(refusal)
            else:
                assert isinstance(result, kind)


def test_a_misplaced_or_mistyped_option_is_named():
    with pytest.raises(h3q.H3QError, match="Did you mean steps"):
        h3q.generate("x", "a.mp4", step=3)
    with pytest.raises(h3q.H3QError, match=r"max_vram .* Pipeline\(\)"):
        h3q.Pipeline(device="cpu").stream("x", "a.mp4", max_vram=6)
