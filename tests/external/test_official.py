"""The released configs, indexes, tokenizer and clips. Set H3Q_OFFICIAL to a clone of MiniMax-AI/MiniMax-H3."""

import json
import os
from pathlib import Path

import av
import pytest
import torch

import h3q
from h3q.checkpoint.layouts.text_encoder import is_used
from h3q.loading.text_encoder import open_text_encoder
from h3q.loading.tokenizer import SPECIAL_TOKENS, make_processor, open_tokenizer
from h3q.loading.vae import open_audio_vae, open_video_vae
from h3q.media.video import load_video

REPO = Path(os.environ.get("H3Q_OFFICIAL", ""))
pytestmark = pytest.mark.skipif("H3Q_OFFICIAL" not in os.environ, reason="set H3Q_OFFICIAL to run this")
OPENERS = {
    "text_encoder": lambda settings: open_text_encoder(REPO, settings, torch.bfloat16, vision=True, absent=True),
    "vae": lambda settings: open_video_vae(REPO, settings, torch.device("cpu"), absent=True),
    "audio_vae": lambda settings: open_audio_vae(REPO, settings, absent=True),
}


@pytest.mark.parametrize(("name", "count"), [("text_encoder", 902), ("vae", 703), ("audio_vae", 1087)])
def test_the_built_in_sizes_are_the_released_ones(name, count):
    built_in, released = OPENERS[name](None), OPENERS[name](REPO / name)
    assert (built_in.tensors, len(built_in.tensors)) == (released.tensors, count)
    for ours, theirs in zip(built_in.model.buffers(), released.model.buffers(), strict=True):
        assert torch.equal(ours, theirs)
    for index in (REPO / name).glob("*.index.json"):
        names = filter(is_used, json.loads(index.read_text())["weight_map"])
        assert {key.removeprefix("model.") for key in names} == built_in.tensors.keys()


def test_the_tokenizer_and_processor():
    tokenizer = open_tokenizer(REPO / "tokenizer", 151936)
    assert tokenizer("".join(SPECIAL_TOKENS))["input_ids"] == list(range(151669, 151676))
    processor = make_processor(tokenizer)
    for ours, name in ((processor.image_processor, ""), (processor.video_processor, "video_")):
        released = json.loads((REPO / "processor" / f"{name}preprocessor_config.json").read_text())
        assert {key: ours.size[key] for key in released["size"]} == released["size"]
        assert (list(ours.image_mean), ours.patch_size) == (released["image_mean"], released["patch_size"])


def test_sample_clips():
    clips = sorted(REPO.glob("assets/*.mp4"))
    assert clips
    for path in clips:
        with av.open(path) as file:
            seconds = float(file.streams.video[0].duration * file.streams.video[0].time_base)
            sound = bool(file.streams.audio)
        if seconds > 15.2:
            with pytest.raises(h3q.H3QError, match="Trim it"):
                load_video(path)
        else:
            video = load_video(path)
            assert (len(video.frames), video.has_audio) == (round(24 * seconds), sound), path
