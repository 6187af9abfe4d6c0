"""Telling files apart by their tensors' names, and reading a text encoder's names as ComfyUI's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from h3q.checkpoint import kinds
from h3q.checkpoint.io.container import Container
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layouts.text_encoder import as_comfyui, is_used, short_name


def qwen(layers, stem="model.layers", norm="self_attn.q_norm", embedding="model.embed_tokens"):
    return [f"{embedding}.weight", *(f"{stem}.{i}.{norm}.weight" for i in range(layers))]


TRANSFORMER = ["video_patch_proj.weight", "audio_patch_proj.weight"]
VIDEO_VAE = ["post_quant_conv.weight", "decoder.transformer_blocks.0.scale1"]
AUDIO_VAE = ["dec_in_proj.weight", "pre_block.attn.zero_k_bias", "decoder.resblocks.0.convs1.0.weight"]
FILES = [
    (kinds.TRANSFORMER, TRANSFORMER),
    (kinds.TEXT, qwen(50)),
    (kinds.TEXT, qwen(64, "model.language_model.layers")),
    (kinds.TEXT, qwen(64, "blk", "attn_q_norm", "token_embd")),
    (kinds.VIDEO, VIDEO_VAE),
    (kinds.VIDEO, [f"first_stage_model.{name}" for name in VIDEO_VAE]),
    (kinds.AUDIO, AUDIO_VAE),
    (kinds.FOREIGN_TEXT, [*qwen(36), "visual.blocks.0.norm1.weight"]),  # Qwen3-VL-8B
    (kinds.FOREIGN_TEXT, qwen(80, norm="input_layernorm")),  # Qwen2.5-VL-72B
    (kinds.FOREIGN_TEXT, [*qwen(62), "model.layers.0.pre_feedforward_layernorm.weight"]),  # Gemma 3
    (kinds.FOREIGN_TEXT, [*qwen(64, "blk", "attn_q_norm", "token_embd"), "blk.1.ssm_out.weight"]),  # Qwen3.5
    (kinds.FOREIGN_TEXT, ["shared.weight", "encoder.block.0.layer.0.SelfAttention.q.weight"]),  # T5
    (kinds.FOREIGN_VAE, ["post_quant_conv.weight", "decoder.conv_in.weight"]),  # Stable Diffusion
    (kinds.FOREIGN_VAE, ["conv2.weight", "decoder.conv1.weight"]),  # Wan
    (kinds.FOREIGN_VAE, ["vocoder.resblocks.0.convs1.0.weight"]),  # LTX audio
    (kinds.FOREIGN_VAE, ["dec_in_proj.weight", "decoder.model.0.weight_g"]),  # MiniMax Music
    (kinds.VISION_TOWER, ["v.blk.0.ln1.weight", "mm.0.weight"]),
    (kinds.CONTROLNET, ["control_blocks.0.attn.qkv_proj.weight", "control_proj_in.weight"]),
    (kinds.TINY_VAE, ["decoder.1.weight", "decoder.3.conv.0.weight", "decoder.22.bias"]),
    (kinds.TINY_VAE, ["1.weight", "3.conv.0.weight"]),
    (kinds.LATENT_UPSCALER, ["conv_in.weight", "in_blocks.1.dwconv.weight"]),
    (kinds.PROMPT_EMBEDDING, ["qwen3vl_32b"]),
    (kinds.TEXT_PROJECTION, ["W", "mean_in", "std_in"]),
    (kinds.IMAGE_TRANSFORMER, ["video_patch_proj.weight"]),
    (kinds.IMAGE_TRANSFORMER, ["proj_in.weight", "context_embedder.weight", "pdd_proj_out.0.weight"]),
    (kinds.LORA, ["lora_unet_blocks_0_mlp_fc1.lora_down.weight"]),
    (kinds.LORA, ["diffusion_model.blocks.0.norm1.diff"]),
    (kinds.LORA, ["base_model.model.layers.49.self_attn.q_proj.lora_A.weight"]),
    (kinds.LYCORIS, ["diffusion_model.blocks.0.mlp.fc1.lokr_w1"]),
    (kinds.LYCORIS, ["lycoris_blocks_0_mlp_fc1.hada_w1_a"]),
    (None, ["weight"]),
]


@pytest.mark.parametrize(("kind", "names"), FILES)
def test_a_file_is_known_by_its_names(kind, names):
    assert kinds.identify(names) == kind


@pytest.mark.parametrize(("outputs", "kind"), [(3072, kinds.VIDEO), (768, kinds.IMAGE_VAE)])
def test_the_image_vae_differs_from_the_video_vae_in_its_shapes(outputs, kind):
    tensors = dict.fromkeys([*VIDEO_VAE, "decoder.proj_out.bias"], Stored("F32", (outputs,)))
    assert kinds.identify(tensors) == kind


def test_an_all_in_one_checkpoint_has_a_prefix_for_each_component():
    components = {
        kinds.TRANSFORMER: ("model.diffusion_model.", TRANSFORMER),
        kinds.TEXT: ("text_encoders.qwen3vl_32b.transformer.", qwen(50)),
        kinds.VIDEO: ("vae.", VIDEO_VAE),
        kinds.AUDIO: ("audio_vae.", AUDIO_VAE),
    }
    names = [prefix + name for prefix, own_names in components.values() for name in own_names]
    assert kinds.component_prefixes(names) == {kind: prefix for kind, (prefix, _) in components.items()}
    assert kinds.identify(names) == kinds.TRANSFORMER


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.weight",
        "output.weight",
        "output_norm.weight",
        "model.norm.weight",
        "model.language_model.norm.weight",
        "language_model.lm_head.weight",
        "blk.50.attn_q.weight",
        "model.language_model.layers.63.mlp.up_proj.weight",
        "model.rotary_emb.inv_freq",
    ],
)
def test_what_follows_the_fiftieth_layer_is_unused(name):
    assert not is_used(name)


@pytest.mark.parametrize("name", ["final_layer.norm.weight", "rope.inv_freq", "decoder.norm_out.weight", "norm_out.x"])
def test_other_components_tensors_all_count_as_used(name):
    assert is_used(name, vision=False)
    assert short_name(name) == name


WORDS = ["model", "visual", "v", "mm", "0", "1", "blk", "blocks", "layers", "deepstack", "attn", "weight", "bias"]
WORDS += ["q_proj", "k_proj", "v_proj", "patch_embd"]
NAMES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=6).map(".".join)
PATCH_NAMES = st.sampled_from(["v.patch_embd.weight", "v.patch_embd.weight.1", "v.patch_embd.bias"])
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 6]), max_size=5).map(tuple)


@given(st.dictionaries(NAMES | PATCH_NAMES, SHAPES, max_size=12))
def test_renaming_never_loses_a_value(shapes):
    tensors = {name: Stored("F32", shape) for name, shape in shapes.items()}
    renamed = as_comfyui(Container(tensors)).tensors
    used = [tensor for name, tensor in tensors.items() if is_used(name)]
    assert sum(tensor.count for tensor in renamed.values()) == sum(tensor.count for tensor in used)
