"""Zero-filled holes are refused wherever weights are read, and zeros that are meant are not."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import h3q
from h3q.checkpoint.io import zeros
from h3q.checkpoint.io.stored import Stored
from support.checkpoint_files import FC1, FORMATS, assert_only, punch_hole, save, small_model
from support.decoded import assert_holds, decoded_tensors
from support.files import edited

QKV = "blocks.0.attn.qkv_proj"
ADALN = "blocks.1.adaln_proj.linear"


def quantized(tensors, folder, format="int8", **options):
    source = save(tensors, folder / "source")
    return h3q.quantize(source, folder / format, format=format, progress=False, **options)


@given(st.lists(st.tuples(st.integers(1, 90), st.integers(0, 700)), min_size=1, max_size=6), st.booleans())
def test_runs_are_measured_to_the_byte_across_pieces(parts, reverse):
    data = b"".join(b"x" * filled + bytes(empty) for filled, empty in parts)
    data = data[::-1] if reverse else data
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zeros, "_PIECE_BYTES", 320)
        found = list(zeros.zero_runs(Stored.computed("U8", (len(data),), lambda: data), 256))
    assert found == [range(*match.span()) for match in re.finditer(rb"\0{256,}", data)]


@given(st.integers(0, 20_000 - 4096), st.integers(1, 19_999))
def test_the_sample_sees_a_run_however_the_reads_cut_it(start, cut):
    data = bytearray(b"x" * 20_000)
    assert not zeros.may_hold_run(memoryview(data), 4096)
    data[start : start + 4096] = bytes(4096)
    assert any(zeros.may_hold_run(read, 4096) for read in (memoryview(data)[:cut], memoryview(data)[cut:]))


@pytest.mark.parametrize("format", FORMATS)
def test_a_hole_in_the_codes_stops_loading(tmp_path, format):
    path = punch_hole(quantized(small_model(), tmp_path, format), f"{FC1}.weight", 40_000, 44_096)
    with pytest.raises(h3q.H3QError, match=rf"{FC1}: has a zero-filled hole.*--allow-zeros"):
        h3q.load_transformer(path, device="cpu")
    assert decoded_tensors(path, allow_zeros=True)[f"{FC1}.weight"].any()


@pytest.mark.parametrize(("format", "suffix"), [("int8", "scale"), ("nvfp4", "scale"), ("w4a8", "s_rel")])
def test_a_hole_in_the_scales_stops_loading(tmp_path, format, suffix):
    path = punch_hole(quantized(small_model(), tmp_path, format), f"{FC1}.weight_{suffix}", 0, 2048)
    with pytest.raises(h3q.H3QError, match=rf"{FC1}: its scales are zero"):
        decoded_tensors(path)


def test_a_hole_that_reordering_splits_is_still_found(tmp_path):
    head_bytes = 128 * 256 * 2
    path = punch_hole(save(small_model(), tmp_path / "model"), f"{QKV}.weight", head_bytes - 2100, head_bytes + 2100)
    with pytest.raises(h3q.H3QError, match=QKV):
        decoded_tensors(path, qkv_order="official")


@pytest.mark.parametrize("layer", [FC1, ADALN, "token_refiner.blocks.0.mlp.fc2", "time_embedder.proj_in"])
def test_a_source_with_a_hole_is_refused_and_so_is_its_faithful_copy(tmp_path, layer):
    source = punch_hole(save(small_model(), tmp_path / "source"), f"{layer}.weight", 10_000, 20_000)
    with pytest.raises(h3q.H3QError, match=layer):
        h3q.quantize(source, tmp_path / "out", prune=True, progress=False)
    assert list(tmp_path.iterdir()) == [source]

    copy = h3q.quantize(source, tmp_path / "out", allow_zeros=True, progress=False)
    assert_only(h3q.validate(copy, src=source, progress=False), layer, "zero-filled hole")
    assert h3q.validate(copy, src=source, allow_zeros=True, progress=False).errors == []


def test_a_merged_lora_does_not_hide_a_hole(tmp_path):
    source = punch_hole(save(small_model(), tmp_path / "source"), f"{FC1}.weight", 10_000, 20_000)
    factors = {f"{FC1}.lora_A.weight": torch.randn(2, 256), f"{FC1}.lora_B.weight": torch.randn(512, 2)}
    with pytest.raises(h3q.H3QError, match=FC1):
        h3q.quantize(source, tmp_path / "out", loras=[save(factors, tmp_path / "lora")], progress=False)


def test_a_download_that_stopped_is_refused_though_whole_tensors_are_zero(tmp_path):
    path = punch_hole(save(small_model(), tmp_path / "model"), f"{FC1}.weight", 0, 512 * 256 * 2 + 8192)
    with pytest.raises(h3q.H3QError, match=f"{FC1}: is all zeros"):
        decoded_tensors(path)


def test_a_layer_that_alone_is_all_zeros_runs_with_a_warning_but_fails_validation(tmp_path, caplog):
    tensors = small_model()
    tensors[f"{FC1}.weight"].zero_()
    path = quantized(tensors, tmp_path, "w4a8")
    assert f"{FC1} is all zeros" in caplog.text
    assert_only(h3q.validate(path, src=tmp_path / "source", progress=False), FC1, "all zeros in the source")


def test_zeros_that_are_meant_are_read_as_they_are(tmp_path):
    tensors = small_model()
    tensors[f"{FC1}.weight"][100:120] = 0  # dead neurons
    tensors[f"{ADALN}.weight"][8 * 256 : 12 * 256] = 0  # what the last block would do to the text
    tensors[f"{ADALN}.bias"][8 * 256 : 12 * 256] = 0
    tensors["condition_proj.bias"].zero_()
    for block in range(2):
        tensors[f"blocks.{block}.attn.to_gate_compress.weight"] = torch.randn(256, 256).bfloat16()
    tensors["blocks.0.attn.to_gate_compress.weight"].view(-1)[1000:] = 0
    for name in [name for name in tensors if name.startswith(("final_layer.video_out", "final_layer.audio_out"))]:
        tensors[name] = torch.cat([tensors[name], torch.zeros_like(tensors[name]), tensors[name]])  # PDD offsets

    for format in FORMATS:
        path = quantized(tensors, tmp_path, format)
        assert_holds(path, tensors, tolerance=0.11)
        assert h3q.validate(path, src=tmp_path / "source", progress=False).errors == []
    assert h3q.validate(tmp_path / "int8", progress=False).errors == []


@pytest.mark.parametrize("scale_of_zeros", [0.0, 1e-30, 1.0])
def test_a_quantized_files_scales_tell_empty_rows_from_a_hole(tmp_path, scale_of_zeros):
    holed = punch_hole(quantized(small_model(), tmp_path), f"{FC1}.weight", 64 * 256, 96 * 256)
    with pytest.raises(h3q.H3QError, match=FC1):
        decoded_tensors(holed)
    meant = edited(
        holed, tmp_path / "meant", lambda tensors: tensors[f"{FC1}.weight_scale"][64:96].fill_(scale_of_zeros)
    )
    assert not decoded_tensors(meant)[f"{FC1}.weight"][64:96].any()


def test_quantize_refuses_a_text_encoder_with_a_hole_but_not_its_padding(model_folder, tmp_path):
    tensors = {
        name: t for file in (model_folder / "text_encoder").glob("*.safetensors") for name, t in load_file(file).items()
    }
    vocabulary = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    vocabulary[len(vocabulary) // 2 :] = 0
    source = save(tensors, tmp_path / "encoder")
    written = load_file(h3q.quantize(source, tmp_path / "sound", progress=False))
    assert "visual.deepstack_merger_list.0.norm.weight" in written  # how ComfyUI recognises it

    name = next(name for name in tensors if name.endswith("layers.7.mlp.down_proj.weight"))
    punch_hole(source, name, tensors[name].nbytes // 4, tensors[name].nbytes // 4 * 3)
    with pytest.raises(h3q.H3QError, match=r"layers\.7\.mlp\.down_proj"):
        h3q.quantize(source, tmp_path / "out", progress=False)
