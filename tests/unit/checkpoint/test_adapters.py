"""Every trainer's keys, kinds and scales give the weights that are written out here, or a refusal by name."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from h3q import H3QError
from h3q.checkpoint.apply_loras import adapt
from h3q.checkpoint.lora import read_lora, read_loras
from h3q.checkpoint.recipe import pick_recipe
from h3q.checkpoint.source import open_checkpoint
from support.adapters import HEAD_DIM, KINDS, RANK, adapter_for, keyed, lora, merged_tensors, save, small_model
from support.convrot import int8_weight, rotated
from support.files import marker
from support.measures import error

FC2 = "blocks.1.mlp.fc2"
QKV = "blocks.0.attn.qkv_proj"
FC1 = "blocks.0.mlp.fc1"


@pytest.fixture(scope="module")
def base():
    return small_model()


@pytest.fixture(scope="module")
def model(base, tmp_path_factory):
    return save(base, tmp_path_factory.mktemp("adapters") / "base.safetensors")


@pytest.fixture
def write(tmp_path):
    return lambda tensors, metadata=None, name="a.safetensors": save(tensors, tmp_path / name, metadata)


@pytest.fixture
def factors():
    return torch.randn(RANK, 64), torch.randn(64, RANK)


def assert_same(tensors, expected):
    assert tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(tensors[name].float(), tensor.float(), rtol=1e-4, atol=2e-6, msg=name)


def pair(down, up, module=FC2):
    return {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}


def applied_scale(base, model, factors, spec):
    down, up = factors
    change = merged_tensors(model, spec)[f"{FC2}.weight"] - base[f"{FC2}.weight"]
    scale = float((change * (up @ down)).sum() / (up @ down).square().sum())
    assert error(change, scale * up @ down) < 1e-5
    return pytest.approx(scale, rel=1e-5)


# Kinds


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_in_every_row_order(base, model, write, monkeypatch, kind):
    """Split q/k/v, diffusers' swapped halves and QKV grouped by head are each adapted as their trainer had them."""
    monkeypatch.setattr("h3q.checkpoint.lora.patches.CHUNK_VALUES", 1500)
    by_head = torch.arange(6 * HEAD_DIM).view(3, 2, HEAD_DIM).transpose(0, 1).flatten()
    modules = {
        f"diffusion_model.{FC2}": (FC2, torch.arange(64)),
        "transformer.transformer_blocks.0.attn.to_k": (QKV, torch.arange(256, 512)),
        "transformer.transformer_blocks.0.attn.to_v": (QKV, torch.arange(512, 768)),
        "transformer.transformer_blocks.0.ff.net.0.proj": (FC1, torch.arange(128).roll(64)),
        "blocks.1.attn.qkv_proj": ("blocks.1.attn.qkv_proj", by_head),
    }
    adapter = {}
    expected = {name: tensor.clone() for name, tensor in base.items()}
    for module, (layer, rows) in modules.items():
        weight = base[f"{layer}.weight"][rows]
        parts, adapted = KINDS[kind](weight)
        adapter |= keyed(module, parts)
        expected[f"{layer}.weight"][rows] = adapted if kind == "set" else weight.lerp(adapted, 0.7)
    assert_same(merged_tensors(model, (write(adapter, {"qkv_layout": "grouped"}), 0.7)), expected)


def test_lycoris_states_a_rotations_limit_for_each_row(base, model, write):
    parts, expected = KINDS["oft"](base[f"{FC2}.weight"])
    adapter = keyed("lycoris_blocks_1_mlp_fc2", parts | {"alpha": parts["alpha"] / 64})
    assert_same(merged_tensors(model, write(adapter)), base | {f"{FC2}.weight": expected})


def test_adapters_apply_in_order_after_any_replacement(base, model, write):
    replacement, expected = adapter_for(base, [FC2], KINDS["set"])
    first, expected = adapter_for(expected, [FC2], lora)
    second, expected = adapter_for(expected, [FC2], KINDS["dora rows"])
    paths = [write(tensors, name=f"{i}.safetensors") for i, tensors in enumerate((first, replacement, second))]
    assert_same(merged_tensors(model, *paths), expected)


def test_strength_zero_changes_nothing(base, model, write):
    assert_same(merged_tensors(model, (write(adapter_for(base, [FC2], KINDS["set"])[0]), 0)), base)


@pytest.mark.parametrize(
    ("key", "tensor", "replaces"),
    [
        ("lora_unet_blocks_0_norm1.w_norm", "blocks.0.norm1.weight", False),
        ("transformer_blocks.1.attn.norm_q.diff", "blocks.1.attn.q_norm.weight", False),
        ("diffusion_model.condition_proj.b_norm", "condition_proj.bias", False),
        ("proj_in.diff_b", "video_patch_proj.bias", False),
        ("diffusion_model.condition_proj.bias.diff", "condition_proj.bias", False),
        ("norm_out.norm.weight.diff_param", "final_layer.norm.weight", False),
        ("diffusion_model.rope.inv_freq.set_weight", "rope.inv_freq", True),
        ("base_model.model.context_embedder.base_layer.bias", "condition_proj.bias", True),
        ("token_refiner.final_norm.modules_to_save.default.weight", "token_refiner.final_norm.weight", True),
        ("token_refiner.refiner_blocks.0.norm2.weight", "token_refiner.blocks.0.norm2.weight", True),
    ],
)
def test_patches_to_small_tensors(base, model, write, key, tensor, replaces):
    adapter, expected = adapter_for(base, [FC2])
    expected[f"{FC2}.weight"] = base[f"{FC2}.weight"].lerp(expected[f"{FC2}.weight"], 0.5)
    adapter[key] = torch.randn_like(base[tensor])
    expected[tensor] = adapter[key] if replaces else base[tensor] + 0.5 * adapter[key]
    assert_same(merged_tensors(model, (write(adapter), 0.5)), expected)


def test_the_second_factors_bias(base, model, write):
    adapter, expected = adapter_for(base, ["condition_proj"])
    bias = adapter["diffusion_model.condition_proj.lora_B.bias"] = torch.randn(64)
    expected["condition_proj.bias"] = base["condition_proj.bias"] + bias / 2
    assert_same(merged_tensors(model, write(adapter)), expected)


# Keys


@pytest.mark.parametrize(
    "template",
    [
        "model.diffusion_model.blocks.1.mlp.fc2.lora_{A}.weight",
        "diffusion_model.blocks.1.mlp.fc2.lora_{A}",
        "diffusion_model.blocks.1.mlp.fc2_lora.{down}.weight",
        "diffusion_model.blocks.1.mlp.fc2.lora.{down}.weight",
        "diffusion_model.blocks.1.mlp.fc2.lora_linear_layer.{down}.weight",
        "diffusion_model.blocks.1.mlp.fc2.weight.lora_{A}.weight",
        "pipe.dit.blocks.1.mlp.fc2.lora.{A}.default.weight",
        "lora_unet__blocks_1_mlp_fc2.lora_{down}.weight",
        "lora_transformer_transformer_blocks_1_ff_net_2.lora_{down}.weight",
        "lycoris_transformer_blocks_1_ff_net_2.lora_{down}.weight",
        "peft_model.base_model.model.transformer_blocks.1.ff.net.2.lora_{A}.style.weight",
        "base_model.model.transformer_ref.transformer_blocks.1.ff.net.2.lora_{down}.default.weight",
        "unet.transformer_blocks.1.ff.net.2.lora_{down}",
    ],
)
def test_spellings(base, model, write, factors, template):
    keys = template.format(A="A", down="down"), template.format(A="B", down="up")
    assert applied_scale(base, model, factors, write(dict(zip(keys, factors, strict=True)))) == 1


def test_every_flattened_name_is_found(base, model, write):
    layers = [name.removesuffix(".weight") for name, tensor in base.items() if tensor.ndim == 2]
    adapter, expected = {}, dict(base)
    for layer in layers:
        parts, expected[f"{layer}.weight"] = lora(base[f"{layer}.weight"])
        adapter |= keyed(f"lora_unet_{layer.replace('.', '_')}", parts)
    assert_same(merged_tensors(model, write(adapter)), expected)


@pytest.mark.parametrize("form", ["fp8", "fp8 scaled", "int8", "int8 convrot"])
def test_quantized_factors(base, model, write, factors, form):
    adapter, decoded = {}, []
    for stem, factor in zip((f"{FC2}.lora_A", f"{FC2}.lora_B"), factors, strict=True):
        if form.startswith("fp8"):
            tensors = {"weight": factor.to(torch.float8_e4m3fn)}
            tensors |= {"weight_scale": torch.tensor(0.5)} if form == "fp8 scaled" else {}
        else:
            tensors = dict(zip(("weight", "weight_scale"), int8_weight(factor, 4), strict=True))
        values = tensors["weight"].float() * tensors.get("weight_scale", 1)
        if form == "int8 convrot":
            tensors["comfy_quant"] = marker(format="int8_tensorwise", convrot=True, convrot_groupsize=4)
            values = rotated(values, 4).float()
        adapter |= keyed(stem, tensors)
        decoded.append(values)
    assert applied_scale(base, model, decoded, write(adapter)) == 1


# Scales


def packed(**fields):
    return {"lora_adapter_metadata": json.dumps(fields)}


@pytest.mark.parametrize(
    ("tensors", "metadata", "scale"),
    [
        ({"scale": 0.3, "alpha": 8}, {}, 0.3),
        ({"lora_alpha": 8, "lora_rank": RANK}, {"alpha": "1"}, 2),
        ({}, {"lora_alpha": "2.0", "lora_rank": "4"}, 0.5),
        ({}, {"network_alpha": "2"}, 0.5),
        ({}, {"ss_network_alpha": "2"}, 0.5),
        ({}, {"ss_network_alpha": "2", "ss_network_module": "networks.lora"}, 1),
        ({}, {"ss_network_alpha": "Dynamic", "alpha": "2"}, 1),
        ({}, {"alpha": "2", "baked_scale": "0.5"}, 1),
        ({}, {"alpha": "2", "alpha_folded": "false"}, 0.5),
        ({}, {"alpha": "2", "conversion": "halves swapped; alpha folded into lora_B"}, 1),
        ({"alpha": 2}, {"ss_network_alpha": "Dynamic"}, 0.5),
        ({}, packed(**{"transformer.lora_alpha": 8, "text_encoder.lora_alpha": 1}), 2),
        ({}, packed(**{"transformer.lora_alpha": 8, "transformer.use_rslora": True}), 4),
        ({}, packed(lora_alpha=8, alpha_pattern={"c2": 1, "mlp.fc2": 12}), 3),
        ({}, packed(lora_alpha=8, alpha_pattern={r"^blocks\.0\..*": 1, r"^blocks\.(1|2)\..*": 16}), 4),
    ],
)
def test_scales_inside_the_file(base, model, write, factors, tensors, metadata, scale):
    adapter = pair(*factors) | keyed(FC2, {key: torch.tensor(value) for key, value in tensors.items()})
    assert applied_scale(base, model, factors, write(adapter, metadata)) == scale


def test_fused_qkv_keeps_the_scale_of_its_stated_rank(base, model, write):
    down, up = torch.randn(3 * RANK, 64), torch.randn(768, 3 * RANK)
    path = write(pair(down, up, QKV), {"lora_alpha": "2", "lora_rank": str(RANK)})
    assert error(merged_tensors(model, path)[f"{QKV}.weight"], base[f"{QKV}.weight"] + up @ down / 2) < 1e-6


def test_a_peft_folder(base, model, write, factors, tmp_path):
    path = write(pair(*factors), name="adapter_model.safetensors")
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps({"r": 64, "rank_pattern": {"fc2": RANK}, "lora_alpha": 6, "use_rslora": True}))
    assert applied_scale(base, model, factors, tmp_path) == 3
    assert applied_scale(base, model, factors, path) == 3
    assert applied_scale(base, model, factors, (path, 1, 2)) == 1
    assert read_lora(open_checkpoint(model), tmp_path).files == [path, config]


@pytest.mark.parametrize(("rank", "scale"), [(RANK, 2), (16, 1)])
def test_a_config_in_a_shared_folder_counts_only_if_it_fits(base, model, write, factors, tmp_path, rank, scale):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 8}))
    assert applied_scale(base, model, factors, write(pair(*factors))) == scale


@pytest.mark.parametrize(
    "metadata",
    [{"alpha": "nan"}, {"alpha": "-1"}, {"lora_adapter_metadata": "["}, packed(alpha_pattern={"(.*)*x": 1})],
)
def test_an_unreadable_alpha_must_be_given(base, model, write, factors, metadata):
    path = write(pair(*factors), metadata)
    with pytest.raises(H3QError, match="FILE:STRENGTH:ALPHA"):
        merged_tensors(model, path)
    assert applied_scale(base, model, factors, (path, 1, 2)) == 0.5


# Heads, gates and schedules


def adapted(model, *paths):
    checkpoint = open_checkpoint(model)
    return adapt(checkpoint, read_loras(paths, checkpoint))[0]


def pdd_adapter(base, form, count=16):
    adapter, expected = {}, dict(base)
    for head, original in (("final_layer.video_out", "proj_out"), ("final_layer.audio_out", "audio_proj_out")):
        for kind in ("weight", "bias"):
            old = base[f"{head}.{kind}"]
            whole = old + 0.02 * torch.randn(count, *old.shape)
            bank = expected[f"{head}.{kind}"] = torch.cat([whole[:1], whole[1:] - whole[0]]).flatten(0, 1)
            change = torch.cat([bank[: len(old)] - old, bank[len(old) :]]).view(len(bank), -1)
            resized = {"lora_up.weight": change, "lora_down.weight": torch.eye(change.shape[1])}
            resized["reshape_weight"] = torch.tensor(bank.shape)
            adapter |= {
                "original": {f"{original}.{kind}": whole},
                "stacked": {f"diffusion_model.{original}.set_{kind}": whole.flatten(0, 1)},
                "offsets": {f"diffusion_model.{head}.set_{kind}": bank},
                "whole under native names": {f"diffusion_model.{head}.set_{kind}": whole.flatten(0, 1)},
                "resized": keyed(f"diffusion_model.{head}.{kind}".removesuffix(".weight"), resized),
            }[form]
    return adapter, expected


@pytest.mark.parametrize("form", ["original", "stacked", "offsets", "whole under native names", "resized"])
def test_a_bank_of_pdd_heads(base, model, write, form):
    adapter, expected = pdd_adapter(base, form)
    path = write(adapter, {"pdd_block_size": "4", "lora_alpha": "4"})
    assert_same(merged_tensors(model, path), expected)
    assert pick_recipe(adapted(model, path)).steps == 4
    assert adapted(model, path).config["pdd_steps"] == 16


def test_a_lora_of_one_head_moves_every_head_of_a_bank(base, model, write):
    bank, expected = pdd_adapter(base, "original")
    style, styled = adapter_for(base, ["final_layer.audio_out"])
    name = "final_layer.audio_out.weight"
    expected[name][:32] += styled[name] - base[name]
    bank_path = write(bank, name="bank.safetensors")
    assert_same(merged_tensors(model, write(style), bank_path), expected)
    with pytest.raises(H3QError, match="each bring a bank"):
        adapted(model, bank_path, bank_path)


def test_gates_bring_their_schedule(base, model, write):
    gate = torch.randn(256, 64)
    gates = {"transformer_blocks.1.attn.to_gate_compress.set_weight": gate}
    path = write(gates, {"finetuned_model": "FastVideo/FastVideo-FastH3-8-Step-V2"})
    added = {"blocks.0.attn.to_gate_compress.weight": 0 * gate, "blocks.1.attn.to_gate_compress.weight": gate}
    assert_same(merged_tensors(model, path), base | added)
    assert str(pick_recipe(adapted(model, path))) == "8 steps, shifts 10 and 3, sparsity 0.8 on tiles of 64"
    in_folder = write(gates, name="FastH3-4-step-LoRA/vsa/adapter_model.safetensors")
    assert pick_recipe(adapted(model, in_folder)).steps == 4
    with pytest.raises(H3QError, match="4step or 8step"):
        pick_recipe(adapted(model, write(gates, name="unnamed.safetensors")))


def test_a_dense_fasth3_lora_only_suggests_its_schedule(model, write, factors):
    checkpoint = adapted(model, write(pair(*factors), name="fasth3_4step_dense.safetensors"))
    assert str(pick_recipe(checkpoint)) == "4 steps, shifts 12 and 3"
    assert pick_recipe(checkpoint, steps=6) is None
    assert pick_recipe(adapted(model, write(pair(*factors), name="turbo_4step.safetensors"))) is None


# Refusals


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["base_model.model.dit.blocks.0.mlp.fc1.lora_A.default.weight"], "RAVEN.*Turbo"),
        (["transformer.endpoint_time_embedder.linear_1.lora_A.weight"], "HyperFlow"),
        (["control_blocks.0.after_proj.weight"], "ControlNet"),
        (["base_model.model.model.language_model.layers.0.self_attn.q_proj.lora_A.weight"], "language-model LoRA"),
        (["lora_te_model_layers_0_mlp_up_proj.lora_down.weight"], "language-model LoRA"),
        (["transformer.transformer_blocks.0.attn.to_q.oft_R.weight"], "orthogonal adapter"),
        (["blocks.0.norm1.weight", "final_layer.norm.weight"], "Ref-Patch"),
        ([f"{FC2}.lora_A.one.weight", f"{FC2}.lora_A.two.weight"], "several PEFT adapters: one, two"),
        (["diffusion_model.blocks.0.self_attn.q.lora_A.weight"], r"nothing in H3 would use.*self_attn\.q"),
        ([f"{FC2}.lora_A.weight", f"{FC2}.alpha"], r"2 keys .*lora_A"),
        ([f"{FC2}.diff_b"], r"fc2\.diff_b"),
        ([f"{FC2}.diff"], r"which is \[64, 64\] here"),
        ([], "no tensors"),
    ],
)
def test_refusals(model, write, keys, message):
    with pytest.raises(H3QError, match=rf"a\.safetensors.*{message}"):
        adapted(model, write(dict.fromkeys(keys, torch.ones(2, 2))))


def test_a_lora_of_changed_base_weights_is_refused(model, write, factors):
    with pytest.raises(H3QError, match="pissa_niter_4"):
        adapted(model, write(pair(*factors), packed(init_lora_weights="pissa_niter_4")))


def test_a_whole_model_is_no_adapter(model):
    with pytest.raises(H3QError, match=r"whole transformer.*--diffusion-model"):
        adapted(model, model)


@pytest.mark.parametrize("spec", ["~nosuchuser/f", (), ("a", "strong"), ("a", 1, 0), ("a", float("nan")), 3])
def test_bad_arguments(model, spec):
    with pytest.raises(H3QError):
        read_loras([spec], open_checkpoint(model))


@given(data=st.data())
def test_a_damaged_adapter_merges_or_is_refused(base, model, data):
    layer = data.draw(st.sampled_from([FC2, "final_layer.audio_out", "final_layer.adaln_proj.linear"]))
    adapter, _ = adapter_for(base, [layer], KINDS[data.draw(st.sampled_from(list(KINDS)))])
    extras = [f"diffusion_model.{layer}.{ending}" for ending in ("reshape_weight", "dora_scale", "set_bias", "scale")]
    key = data.draw(st.sampled_from([*adapter, *extras]))
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, RANK, 32, 64]), max_size=3))
    dtype = data.draw(st.sampled_from([torch.float32, torch.int8, torch.int64, torch.float8_e4m3fn]))
    path = save(adapter | {key: torch.ones(shape).to(dtype)}, model.with_name("damaged.safetensors"))
    try:
        tensors = merged_tensors(model, path)
    except H3QError as refusal:
        assert "damaged.safetensors" in str(refusal)
    else:
        assert all(tensor.isfinite().all() for tensor in tensors.values())
