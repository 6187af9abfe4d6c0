"""What h3q does without diffusers and transformers, against what they do: shapes, tokens, tiles and bits."""

import json
import os
import random
import shutil
from dataclasses import asdict, fields
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import h3q
from h3q.loading.empty_model import empty_model
from h3q.loading.text_encoder import RELEASED_CONFIG, open_text_encoder
from h3q.loading.tokenizer import SPECIAL_TOKENS, open_tokenizer
from h3q.loading.vae import open_audio_vae, open_video_vae
from h3q.media.condition import Condition
from h3q.models import text_encoder
from h3q.models.qwen import QwenConfig
from h3q.models.shapes.audio_vae import AudioVaeConfig
from h3q.models.shapes.expected import ExpectedShapes
from h3q.models.shapes.video_vae import VideoVaeConfig
from h3q.models.text_input import IMAGE_MODALITY, VIDEO_MODALITY, PromptTokens, build_text_input
from h3q.models.tiles import Tiling
from h3q.runtime.offload import LayerOffloader, Placement

CPU = torch.device("cpu")
VAE_CLASSES = {VideoVaeConfig: "AutoencoderKLMiniMaxH3", AudioVaeConfig: "AutoencoderKLMiniMaxH3Audio"}
OTHER_VIDEO = VideoVaeConfig(
    latent_channels=5,
    block_out_channels=(32, 64, 96),
    layers_per_block=3,
    spatial_downsample_factors=(2, 1, 1),
    temporal_downsample_factors=(1, 2, 1),
    decoder_num_layers=1,
    decoder_num_attention_heads=3,
    decoder_num_register_tokens=2,
    decoder_ffn_mult=2,
)
OTHER_AUDIO = AudioVaeConfig(3, (2, 6), 24, 4, 2, 40, (4, 3), (8, 5), (3, 5), ((1,), (1, 2)))


def shapes_of(build):
    return ExpectedShapes.of(empty_model(Path("oracle"), build))


@pytest.mark.parametrize("config", [VideoVaeConfig(), OTHER_VIDEO, AudioVaeConfig(), OTHER_AUDIO])
def test_a_vaes_table_has_diffusers_tensors(config):
    model_class = getattr(diffusers, VAE_CLASSES[type(config)])
    expected = shapes_of(lambda: model_class(**asdict(config)))
    assert config.shapes() == expected
    assert list(config.shapes().linears) == list(expected.linears)


@pytest.mark.parametrize("config_class", VAE_CLASSES)
def test_a_vaes_settings_and_defaults_are_diffusers(config_class):
    code = getattr(diffusers, VAE_CLASSES[config_class]).__init__.__wrapped__
    theirs = dict(zip(code.__code__.co_varnames[1:], code.__defaults__, strict=False))
    ours = {field.name: field.default for field in fields(config_class)}
    assert ours == theirs | {"latents_mean": None, "latents_std": None}


def test_the_video_vaes_fp32_layers_are_diffusers():
    vae = open_video_vae(Path("absent"), None, torch.device("cuda"), absent=True)
    kept = set(diffusers.AutoencoderKLMiniMaxH3._keep_in_fp32_modules)
    for name in vae.tensors:
        assert vae.dtype(name) == (torch.float32 if kept & set(name.split(".")) else torch.float16)


@pytest.mark.parametrize("stated", [RELEASED_CONFIG, {"text_config": {"attention_bias": True}, "vision_config": {}}])
def test_the_text_encoder_has_transformers_tensors(stated, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(stated))
    ours = open_text_encoder(tmp_path, tmp_path, torch.bfloat16, vision=True, absent=True)
    config = transformers.Qwen3VLConfig.from_pretrained(tmp_path)
    config.text_config.num_hidden_layers = 50
    expected = shapes_of(lambda: transformers.Qwen3VLModel(config)).by_tensor()
    del expected["language_model.norm.weight"]
    assert {name: tensor.shape for name, tensor in ours.tensors.items()} == expected
    assert ours.config.text_config.rope_theta == config.text_config.rope_parameters["rope_theta"]


def test_rotary_settings_are_read_in_the_older_form():
    older = {"rope_theta": 7, "rope_scaling": {"type": "default", "mrope_section": [1, 2, 3]}}
    text = QwenConfig.read({"text_config": older}).text_config
    assert (text.rope_theta, text.mrope_section) == (7, (1, 2, 3))


@pytest.mark.parametrize(
    ("opener", "stated", "cause"),
    [
        ("text", {"text_config": {"rope_scaling": {"rope_type": "yarn"}}}, "rope_type is yarn"),
        ("text", {"text_config": {"rope_scaling": {"type": "linear"}}}, "rope_type is linear"),
        ("text", {"text_config": {"hidden_act": "relu"}}, "hidden_act is relu"),
        ("text", {"text_config": {"num_key_value_heads": 5}}, "key heads"),
        ("text", {"text_config": [1]}, "text_config is not an object"),
        ("text", {"vision_config": {"depth": 10**9}}, "depth is 1000000000"),
        ("video", {"latent_channels": "24"}, "latent_channels is 24, not a whole number"),
        ("video", {"block_out_channels": [128]}, "downsampling factors"),
        ("video", {"norm_num_groups": 7}, "groups"),
        ("video", {"norm_eps": float("nan")}, "norm_eps is nan"),
        ("video", {"decoder_rope_dim_ratio": 0.5}, "decoder_rope_dim_ratio"),
        ("audio", {"decoder_rates": [2] * 7}, "decoder_rates"),
        ("audio", {"resblock_dilation_sizes": [1, 3, 5]}, "not a list"),
        ("audio", {"encoder_dim": True}, "encoder_dim is True"),
    ],
)
def test_settings_that_cannot_run_are_refused_when_the_file_is_opened(opener, stated, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(stated))
    openers = {
        "text": lambda: open_text_encoder(tmp_path, tmp_path, torch.bfloat16, vision=True, absent=True),
        "video": lambda: open_video_vae(tmp_path, tmp_path, CPU, absent=True),
        "audio": lambda: open_audio_vae(tmp_path, tmp_path, absent=True),
    }
    with pytest.raises(h3q.H3QError, match=cause):
        openers[opener]()


def noise(frames, height, width):
    return np.random.default_rng(frames).integers(0, 256, (frames, height, width, 3), dtype=np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("with_vision", [False, True])
def test_the_language_layers_give_transformers_bits(model_folder, device, dtype, with_vision, monkeypatch):
    folder = model_folder / "text_encoder"
    encoder = open_text_encoder(folder, folder, dtype, vision=True).validated()
    tokenizer = open_tokenizer(model_folder / "tokenizer", encoder.config.text_config.vocab_size)
    clips = [noise(1, 32, 96), noise(39, 64, 32), noise(1, 64, 32)] if with_vision else []
    text = build_text_input(PromptTokens((5, 9, 200)), [Condition("reference", clip) for clip in clips], tokenizer)
    layers = LayerOffloader(text_encoder.layer_specs(encoder), device, Placement())
    states = text_encoder.encode_text(encoder, layers, text).states

    oracle = transformers.Qwen3VLModel.from_pretrained(folder, dtype=dtype).to(device).requires_grad_(False)
    oracle.language_model.norm = torch.nn.Identity()
    del oracle.language_model.layers[50:]
    inputs = {"input_ids": torch.tensor([text.ids]), "mm_token_type_ids": torch.tensor([text.modality_ids])}
    if with_vision:
        inputs["pixel_values"], inputs["image_grid_thw"] = text.vision[IMAGE_MODALITY]
        inputs["pixel_values_videos"], inputs["video_grid_thw"] = text.vision[VIDEO_MODALITY]
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if device.type == "cuda":  # so that both take the same attention kernel
        monkeypatch.setattr("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *args, **named: False)
    with text_encoder.without_cudnn_attention():
        expected = oracle(**{name: value.to(device) for name, value in inputs.items()}, use_cache=False)
    assert torch.equal(states, expected.last_hidden_state.cpu())


def test_tiles_lie_and_blend_as_in_diffusers():
    oracle = empty_model(Path("oracle"), lambda: diffusers.AutoencoderKLMiniMaxH3(decoder_num_layers=1))
    for latents in range(1, 513):
        starts, lengths, _ = oracle._split_tiles(16 * latents, 256, 64)
        expected = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        assert Tiling.of(latents, 1, 16).scaled(16).rows == expected

    for dtype in (torch.float32, torch.float16):
        for height, width in ((48, 84), (18, 30), (2, 17), (3, 3)):
            tiling = Tiling.of(height, width, 16).scaled(16)
            tiles = torch.randn(len(tiling.tiles), 2, *tiling.tile_size).to(dtype)
            overlaps = [oracle._split_tiles(16 * side, 256, 64)[2] for side in (height, width)]
            expected = oracle._stitch_tiles([list(row) for row in tiles.split(len(tiling.columns))], *overlaps)
            assert torch.equal(tiling.stitch(tiles.unbind()), expected)


PIECES = [
    *SPECIAL_TOKENS,
    *("<|endoftext|>", "<|im_start|>", "<think>", "<Picture 1>: ", "<0.2 seconds>", "<d", "|>"),
    *("the", " fox", "They'LL", "it's", "1234", " ", "   ", "\n", "\r\n\n", "\t", "...", "!?", "\u00a0", "\0"),
    *("e\u0301", "\u00e9", "\u0338", "\u72d0\u72f8", "\U0001f98a", "\u0645\u0631", "\u212b"),
]


def assert_same_tokens(folder):
    theirs = transformers.Qwen2Tokenizer.from_pretrained(folder)
    theirs.add_tokens(list(SPECIAL_TOKENS), special_tokens=True)
    ours = open_tokenizer(folder, len(theirs))
    choices = random.Random(0).choices
    for length in range(300):
        text = "".join(choices(PIECES, k=length % 30))
        assert ours.encode(text) == theirs(text, add_special_tokens=False)["input_ids"], text


@pytest.mark.parametrize("form", ["tokenizer.json", "numbered in the config", "older files", "prefix space"])
def test_each_form_of_tokenizer_gives_transformers_ids(form, tmp_path):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(["".join(PIECES[7:])] * 2, vocab_size=330, show_progress=False)
    trained.save_model(str(tmp_path))
    size = trained.get_vocab_size()
    added = {"<|endoftext|>": size, "<|im_start|>": size + 1, "<think>": size + 2}
    config = {"add_prefix_space": form == "prefix space", "additional_special_tokens": ["<|im_start|>", "</d>"]}
    if form == "older files":
        (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    else:
        flags = {"lstrip": False, "normalized": False, "rstrip": True, "special": False}
        config["added_tokens_decoder"] = {index: {"content": token, **flags} for token, index in added.items()}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if form == "tokenizer.json":
        transformers.Qwen2Tokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert_same_tokens(tmp_path / "saved" if form == "tokenizer.json" else tmp_path)


@pytest.mark.needs("H3Q_OFFICIAL")
def test_the_released_tokenizer_gives_transformers_ids():
    assert_same_tokens(Path(os.environ["H3Q_OFFICIAL"]) / "tokenizer")


@pytest.mark.needs("H3Q_COMFY_ROOT")
def test_comfyuis_tokenizer_gives_transformers_ids():
    assert_same_tokens(Path(os.environ["H3Q_COMFY_ROOT"]) / "comfy/text_encoders/qwen25_tokenizer")


@pytest.mark.parametrize(
    ("file", "content"),
    [("tokenizer.json", "{}"), ("tokenizer.json", "<html>"), ("tokenizer_config.json", '{"added_tokens_decoder": 3}')],
)
def test_a_damaged_tokenizer_is_refused(model_folder, file, content, tmp_path):
    folder = shutil.copytree(model_folder / "tokenizer", tmp_path / "tokenizer")
    (folder / file).write_text(content)
    with pytest.raises(h3q.H3QError, match="tokenizer can't be used"):
        open_tokenizer(folder, 151936)
