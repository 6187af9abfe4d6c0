"""Either QKV order is read in every format, and the order comes from the best evidence there is."""

import json

import pytest
import torch

import h3q
from h3q.checkpoint.layer import Layer
from h3q.checkpoint.qkv_probe import probe_qkv_order
from h3q.checkpoint.source import open_checkpoint
from h3q.formats.layout import Format
from support.checkpoint_files import save, save_gguf, small_model
from support.decoded import assert_holds
from support.files import metadata_of, official_order, write_shards
from support.kitchen import KITCHEN_FORMATS, kitchen_tensors

HEADS = 8


def is_qkv(name):
    return name.endswith("qkv_proj.weight")


def trained_looking(blocks=2, head_dim=128):
    """Return a model whose row norms depend on the part and the channel, as after training."""
    tensors = small_model(blocks, HEADS, head_dim)
    for name in filter(is_qkv, tensors):
        logs = 0.15 * torch.randn(3, 1, head_dim) + 0.15 * torch.randn(3, HEADS, head_dim)
        logs += torch.tensor([0.1, 0.0, -0.1]).view(3, 1, 1)
        tensors[name] = (tensors[name] * logs.exp().view(-1, 1)).bfloat16()
    return tensors


def native_order(weight, head_dim):
    return weight.view(-1, 3, head_dim, weight.shape[1]).transpose(0, 1).reshape(weight.shape)


def order_of(path, **options):
    checkpoint = open_checkpoint(path, **options)
    return checkpoint.qkv_order, checkpoint.qkv_note


# Heads of 96 rows don't fill the tiles in which scales are swizzled.
@pytest.mark.parametrize(("format", "head_dim"), [*((f, 128) for f in KITCHEN_FORMATS), ("nvfp4", 96), ("mxfp8", 96)])
def test_rows_grouped_by_head_are_found_and_reordered(tmp_path, format, head_dim):
    expected = trained_looking(blocks=1, head_dim=head_dim)
    stored = official_order(expected, head_dim)
    for name in list(filter(is_qkv, stored)):
        tensors, packed = kitchen_tensors(stored[name].float(), format)
        stored |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}
        expected[name] = native_order(packed.dequantize(), head_dim)
    path = save(stored, tmp_path / "model")
    assert_holds(path, expected, tolerance=1e-5)
    assert "going by its weights" in open_checkpoint(path).qkv_note


def test_a_gguf_file_grouped_by_head_is_found_and_reordered(tmp_path):
    values = save_gguf(official_order(trained_looking()), tmp_path / "model.gguf", packed=is_qkv)
    expected = values | {name: native_order(values[name], 128) for name in filter(is_qkv, values)}
    assert_holds(tmp_path / "model.gguf", expected)


def test_the_weights_overrule_the_container(tmp_path):
    tensors = trained_looking()
    assert_holds(write_shards(tensors, tmp_path / "shards"), tensors)
    assert_holds(save(official_order(tensors), tmp_path / "file"), tensors)


@pytest.mark.parametrize(("odd_blocks", "expected"), [(1, "official"), (4, None)])
def test_nearly_all_layers_must_agree(tmp_path, odd_blocks, expected):
    native = trained_looking(blocks=9)
    odd = {name: native[name] for name in list(filter(is_qkv, native))[-odd_blocks:]}
    checkpoint = open_checkpoint(save(official_order(native) | odd, tmp_path / "model"))
    assert checkpoint.qkv_order == (expected or "native")
    assert checkpoint.qkv_order_assumed == (expected is None)


class InMemory:
    """Stands in for a stored tensor of row scales."""

    def __init__(self, tensor):
        self.count = tensor.numel()
        self.load = lambda: tensor


@pytest.mark.parametrize("heads", [2, 8, 56])
def test_norms_without_a_pattern_never_decide(heads):
    int8 = Format("int8", rotation=256)
    for _ in range(100):
        # Heads differ, and a head's q, k and v rise and fall together, but no part differs from another.
        logs = (
            0.3 * torch.randn(3, 1, heads, 1) + 0.1 * torch.randn(3, 3, heads, 1) + 0.2 * torch.randn(3, 3, heads, 128)
        )
        layers = [Layer("qkv", (layer.numel(), 256), int8, {"weight_scale": InMemory(layer.exp())}) for layer in logs]
        assert probe_qkv_order(layers, 128) is None


def test_an_assumed_order_is_said_and_never_recorded(tmp_path):
    tensors = small_model()
    assert order_of(write_shards(tensors, tmp_path / "shards"))[0] == "official"
    source = save(tensors, tmp_path / "source")
    output = h3q.quantize(source, tmp_path / "output", progress=False)
    for path in (source, output):
        order, note = order_of(path)
        assert order == "native"
        assert "native is assumed" in note
        assert note in h3q.validate(path, progress=False).warnings


def test_an_order_that_the_weights_showed_is_recorded(tmp_path):
    output = h3q.quantize(save(official_order(trained_looking()), tmp_path / "in"), tmp_path / "out", progress=False)
    assert json.loads(metadata_of(output)["h3q"])["qkv_order"] == "native"
    assert order_of(output) == ("native", None)


def test_the_option_beats_the_record_which_beats_the_weights(tmp_path):
    by_head = save(official_order(trained_looking()), tmp_path / "in")
    output = h3q.quantize(by_head, tmp_path / "out", qkv_order="native", progress=False)
    assert order_of(output) == ("native", None)
    assert order_of(output, qkv_order="official") == ("official", None)


def test_a_record_of_version_1_stands_unless_the_weights_show_that_it_was_a_wrong_guess(tmp_path):
    record = {"h3q": json.dumps({"version": 1, "qkv_order": "native", "kept": []})}
    assert order_of(save(small_model(), tmp_path / "random", record)) == ("native", None)
    assert order_of(save(trained_looking(), tmp_path / "right", record)) == ("native", None)
    assert order_of(save(official_order(trained_looking()), tmp_path / "wrong", record))[0] == "official"


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("minimax_h3_fl2va_pruned_int8_convrot.safetensors", "native"),
        ("minimax_h3_ref2va_bf16.safetensors", "native"),
        ("minimax_h3_fl2va_pruned-Q4_K_M.gguf", "native"),
        ("MiniMax-H3-FL2VA_int8_convrot.safetensors", "native"),
        ("MiniMax-H3-FL2VA_bf16.safetensors", "official"),
        ("MiniMax-H3-Ref2VA-pruned_rank8_bf16.safetensors", "official"),
    ],
)
def test_the_weights_never_alter_a_published_file(tmp_path, name, order):
    misleading = trained_looking(blocks=1)
    if order == "native":
        misleading = official_order(misleading)
    assert order_of(save(misleading, tmp_path / name)) == (order, None)


def test_minimaxs_shards_and_sglangs_copies_are_known(tmp_path):
    folder = write_shards(trained_looking(), tmp_path / "shards", count=13)
    config = {"_class_name": "MiniMaxH3DiTModel"}
    (folder / "config.json").write_text(json.dumps(config))
    assert order_of(folder) == ("official", None)
    (folder / "config.json").write_text(json.dumps(config | {"checkpoint_qkv_layout": "native"}))
    assert order_of(folder) == ("native", None)
