"""Sparse attention against dense attention, comfy-kitchen, FastVideo and the description of VSA-H3."""

import ast
import functools
import math
import os
from itertools import chain, product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import h3q
from h3q.arithmetic import ceil_div
from h3q.kernels.rope import Rotary
from h3q.kernels.routing import Segment, route_torch, vsa_pattern
from h3q.kernels.sparse import sparse_attention
from h3q.models.dit.block import AttentionMetadata, run_block_
from h3q.models.dit.segments import packed_segments
from support.attention_cases import exact
from support.inputs import h3_inputs, packed_inputs, predict
from support.measures import error
from support.sources import DATA

CPU = torch.device("cpu")
CUBES = {64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8)}


def structured(tokens, device, heads=2):
    """Return Q, K and V whose neighbours are alike and which have a mean, so that routes and centres matter."""
    shared = torch.randn(3, 1, heads, ceil_div(tokens, 50), 128).repeat_interleave(50, 3)[:, :, :, :tokens]
    return (0.8 * torch.randn(3, 1, heads, tokens, 128) + shared / 2 + torch.randn(3, 1, heads, 1, 128) / 3).to(device)


def described_tiles(segments, slots):
    """Return the dense tiles and each video's tiles, as lists of rows."""
    dense = [list(rows[i : i + slots]) for rows, grid in segments if not grid for i in range(0, len(rows), slots)]
    videos = []
    for rows, grid in (segment for segment in segments if segment.grid):
        cubes = {}
        videos.append(cubes)
        for row, place in zip(rows, product(*map(range, grid)), strict=True):
            cubes.setdefault(tuple(at // side for at, side in zip(place, CUBES[slots], strict=True)), []).append(row)
    return dense, [[cubes[key] for key in sorted(cubes)] for cubes in videos]


def described_vsa(q, k, v, gate, segments, slots, sparsities):
    """Return VSA for one head, worked out tile by tile from its description."""
    dense, videos = described_tiles(segments, slots)
    tiles = [*dense, *chain(*videos)]
    out = torch.empty_like(q)
    q_means, k_means, v_means = (torch.stack([x[rows].mean(0) for rows in tiles]) for x in (q, k, v))
    for i, (rows, scores) in enumerate(zip(tiles, q_means @ k_means.T / math.sqrt(128), strict=True)):
        keys = [row for tile in dense for row in tile]
        first = len(dense)
        for video, sparsity in zip(videos, sparsities, strict=True):
            kept = len(video) if i < len(dense) else math.ceil((1 - sparsity) * len(video))
            keys += [row for j in scores[first : first + len(video)].topk(kept).indices for row in video[j]]
            first += len(video)
        out[rows] = (q[rows] @ k[keys].T / math.sqrt(128)).softmax(1) @ v[keys] + gate[rows] * (
            scores.softmax(0) @ v_means
        )
    return out


@pytest.mark.parametrize("kind", ["vsa", "vsa-int8", "sol", "sol-int8"])
def test_keeping_every_tile_is_dense_attention(device, kind):
    q, k, v = torch.randn(3, 2, 3, 700, 128, device=device)
    every = h3q.attention(q, k, v, kind=kind, grid=(7, 9, 10), sparsity=0, vsa_tile=128, sol_tau=-1e4)
    assert error(every, exact(q, k, v)) < (0.04 if "int8" in kind else 1e-5)


@pytest.mark.parametrize("slots", CUBES)
def test_vsa_with_a_reference_video_is_as_described(device, slots):
    segments = [Segment(range(70)), Segment(range(70, 610), (6, 9, 10)), Segment(range(610, 750))]
    segments.append(Segment(range(750, 1740), (9, 10, 11)))
    q, k, v = structured(1740, device, 1)
    pattern = vsa_pattern(segments, slots, 0.8, 0.6, device)
    gate = torch.randn_like(q)
    out = torch.empty_like(q)
    coarse = sparse_attention(q, k, v, out, pattern, int8=False)
    expected = described_vsa(*(x[0, 0].double().cpu() for x in (q, k, v, gate)), segments, slots, (0.6, 0.8))
    assert error((out + gate * coarse[:, :, pattern.tile_of_row])[0, 0], expected) < 1e-5


@pytest.mark.parametrize(("slots", "tiles", "kept"), [(64, 660, 66), (128, 360, 36)])
def test_the_tiles_of_a_768p_clip(slots, tiles, kept):
    pattern = vsa_pattern([Segment(range(37296), (37, 24, 42))], slots, 0.9, 0.9, CPU)
    assert (pattern.regions.tolist(), pattern.tiles.sizes.sum()) == ([[0, tiles, kept]], 37296)


@pytest.mark.parametrize("bits", ["", "-int8"])
def test_sol_agrees_with_comfy_kitchen(device, bits):
    """On a CPU kitchen runs its FP32 reference, and on a GPU its own 8-bit kernel."""
    kitchen = pytest.importorskip("comfy_kitchen")
    qkv = structured(2000, device).bfloat16()
    inputs = (qkv if device.type == "cuda" else qkv.float()).transpose(2, 3).contiguous()
    theirs = kitchen.sol_attn(*inputs, tau=1.0, sink_blocks=[0, 2], sink_q=[0, 2]).transpose(1, 2)
    ours = h3q.attention(*inputs.transpose(2, 3), kind=f"sol{bits}", grid=(19, 10, 10))
    assert error(ours, theirs) < (0.04 if bits or device.type == "cuda" else 1e-5)
    assert error(exact(*qkv), theirs) > 0.1


@pytest.mark.parametrize("bits", ["", "-int8"])
def test_vsa_agrees_with_comfy_kitchen(device, bits):
    """Kitchen takes rows in tile order and also keeps each tile's neighbours, so here those are the best anyway."""
    kitchen = pytest.importorskip("comfy_kitchen")
    segments = [Segment(range(70)), Segment(range(70, 1030), (80, 4, 3))]
    tiles = vsa_pattern(segments, 64, 0.75, 0, device).tiles
    q, k, v = structured(1030, device)
    angles = (torch.arange(960, device=device) // 48 * 0.15)[:, None]
    for x in (q, k):
        x[:, :, 70:, :2] = 30 * torch.cat((angles.cos(), angles.sin()), dim=1)
    q[..., :2] /= 2
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    q, k, v, gate = (x.to(dtype) for x in (q, k, v, torch.randn_like(q)))
    tiled = [x[:, :, tiles.rows.flatten()].transpose(1, 2).contiguous() for x in (q, k, v, gate)]
    options = {"sink_blocks": [0, 2], "sink_q": [0, 2], "block_len": tiles.sizes, "coarse_gate": tiled[3]}
    theirs = kitchen.sol_attn(*tiled[:3], topk_ratio=0.25, tail=False, **options).transpose(1, 2)
    ours = h3q.attention(q, k, v, kind=f"vsa{bits}", grid=(80, 4, 3), sparsity=0.75, gate=gate)
    tolerance = 0.04 if bits or device.type == "cuda" else 1e-5
    assert error(ours[:, :, tiles.rows[tiles.real]], theirs[:, :, tiles.real.flatten()]) < tolerance


@pytest.mark.needs("H3Q_FASTVIDEO")
@pytest.mark.parametrize("slots", CUBES)
def test_tiles_and_routes_agree_with_fastvideo(slots):
    root = os.environ["H3Q_FASTVIDEO"]
    theirs = {"torch": torch, "math": math, "functools": functools, "_TILE_ELEMS": 256}
    theirs |= dict.fromkeys(("VSA_TILE_SIZE", "VSA_H3_TILE_SIZE", "Any"))
    for name in ("video_sparse_attn", "video_sparse_attn_h3"):  # their functions, without the package's many imports
        tree = ast.parse(Path(root, "fastvideo", "attention", "backends", f"{name}.py").read_text())
        tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        exec("from __future__ import annotations\n" + ast.unparse(tree), theirs)
    order, sizes, _, dense, video = theirs["_h3_tile_geometry"]((300, 1008, 414), (37, 24, 42), CPU, CUBES[slots])
    segments = [Segment(range(300)), Segment(range(300, 1308)), Segment(range(1308, 1722))]
    pattern = vsa_pattern([*segments, Segment(range(1722, 39018), (37, 24, 42))], slots, 0.9, 0.9, CPU)
    assert (pattern.tiles.rows[pattern.tiles.real].tolist(), pattern.tiles.sizes.tolist()) == (
        order.tolist(),
        sizes.tolist(),
    )
    q, k, v = torch.randn(3, len(sizes), 128)
    mask = theirs["_build_block_mask"]((q @ k.T)[None, None], dense, video, 0.9, True)
    assert torch.equal(route_torch(q, k, v, pattern).chosen, mask[0, 0])


GRIDS = st.tuples(st.sampled_from([2, 7, 12]), st.integers(1, 5), st.integers(1, 5))


@pytest.mark.slow
@given(st.lists(st.tuples(st.sampled_from(["image", "video", "audio"]), GRIDS, st.integers(0, 9)), max_size=5), GRIDS)
def test_references_are_found_from_positions(references, target):
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3Ref2VAPrepareLayoutStep

    expected = [(30000, None)]
    items, image_latents, audio_latents = [], [], []
    for kind, grid, audio_length in references:
        if kind == "image":
            audio_length = 0
            grid = (1, *grid[1:])
        elif kind == "audio":
            audio_length += 1
        items.append(SimpleNamespace(kind=kind, has_audio=audio_length > 0))
        if audio_length:
            audio_latents.append(torch.empty(2 * audio_length))
            expected.append((2 * audio_length, None))
        if kind != "audio":
            image_latents.append(torch.empty(1, 1, grid[0], 2 * grid[1], 2 * grid[2]))
            expected.append((math.prod(grid), grid if kind == "video" else None))
    sizes = target[0], 2 * target[1], 2 * target[2], 8, (1, 2, 2), 2, 2, 0
    pack = MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence
    positions, _, video, audio, *_ = pack(torch.ones(30000), items, image_latents, audio_latents, *sizes)
    found = [(len(rows), grid) for rows, grid in packed_segments(positions.float(), video, audio)]
    assert found == [*expected, (16, None), (math.prod(target), target)]


@pytest.mark.parametrize("keyframes", [("first",), ("last",), ("first", "last")])
@pytest.mark.slow
def test_keyframes_are_one_dense_segment(keyframes):
    inputs = h3_inputs(keyframes=keyframes)
    found = packed_segments(inputs["position_ids"], inputs["video_indices"], inputs["audio_indices"])
    assert [(len(rows), grid) for rows, grid in found] == [
        (70, None),
        (60 * len(keyframes), None),
        (74, None),
        (420, (7, 6, 10)),
    ]


@pytest.mark.slow
def test_rows_in_another_order_are_refused(int8_file):
    with pytest.raises(h3q.H3QError, match="H3's order"):
        predict(h3q.load_transformer(int8_file, attention="sol"), packed_inputs())


@pytest.mark.parametrize("kind", ["sol", "sol-int8"])
@pytest.mark.slow
def test_sol_keeps_the_first_steps_and_blocks_dense(seven_blocks, int8_file, device, kind):
    def same(path, sigma):
        kinds = (kind, "int8" if "int8" in kind else "exact")
        inputs = h3_inputs(sigma=sigma, device=device)
        return torch.equal(*(predict(h3q.load_transformer(path, device=device, attention=x), inputs) for x in kinds))

    assert [same(seven_blocks, 0.985), same(seven_blocks, 0.975), same(int8_file, 0.5)] == [True, False, True]


@pytest.mark.parametrize("kind", ["vsa", "vsa-int8", "sol", "sol-int8"])
@pytest.mark.slow
def test_fusing_chunking_and_streaming_change_no_bit(seven_blocks, omniref, device, kind):
    path = omniref if "vsa" in kind else seven_blocks
    inputs = h3_inputs(sigma=0.7992, device=device, batch=2)
    expected = predict(h3q.load_transformer(path, device=device, attention=kind, attn_chunk_budget=0), inputs)
    for options in ({"fuse": False}, {"attn_chunk_budget": 1e-6, "offload_to_cpu": True}):
        assert torch.equal(
            predict(h3q.load_transformer(path, device=device, attention=kind, **options), inputs), expected
        )


def test_a_gated_block_is_as_described(device):
    """Against a block written out in FP64, on the golden OmniRef's weights."""
    model = h3q.load_transformer(DATA / "h3_tiny_omniref.safetensors", device=device, dtype=torch.float32)
    block = model.blocks[1]
    segments = [Segment(range(70)), Segment(range(70, 1060), (9, 10, 11))]
    x = torch.randn(1060, 64, device=device)
    modulation = torch.zeros(1, 6, 64, device=device)
    modulation[0, 2] = 1
    w = {name: weight.double().cpu() for name, weight in block.state_dict().items()}

    def normed(rows, weight):
        return torch.nn.functional.rms_norm(rows, weight.shape, weight, 1e-5)

    h = normed(x.double().cpu(), w["norm1"])
    q, k, v = (h @ w["qkv_proj.weight"].T).view(-1, 3, 2, 128).permute(1, 2, 0, 3)
    gates = (h @ w["to_gate_compress.weight"].T).chunk(2, dim=1)
    heads = zip(normed(q, w["q_norm"]), normed(k, w["k_norm"]), v, gates, strict=True)
    expected = torch.cat([described_vsa(*head, segments, 128, [0.9]) for head in heads], 1) @ w["out_proj.weight"].T
    no_rotation = Rotary(x.new_ones(1060, 48), x.new_zeros(1060, 48))
    layout = AttentionMetadata(no_rotation, 1, model.execution.pattern(segments, device))
    result = run_block_(x.clone(), block, modulation, x.new_zeros(1060).int(), layout, model.execution)
    assert error(result - x, expected) < 1e-5
