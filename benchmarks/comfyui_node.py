"""Time ComfyUI's own real-width INT8 blocks with and without the h3q node, beside the blocks of ``h3q bench``.

cd ComfyUI; python PATH/TO/benchmarks/comfyui_node.py

It prints the share of ``h3q bench``'s gain over comfy-kitchen that the node keeps. A block's time in ComfyUI is that of
a forward with several blocks, less that of one with none, divided by their number.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from h3q.arithmetic import relative_error
from h3q.bench import peers
from h3q.bench.suites import our_block
from h3q.bench.timing import race
from h3q.bench.workload import Workload
from h3q.checkpoint.architecture import BLOCK_LINEAR
from h3q.checkpoint.synthetic import random_checkpoint
from h3q.config import DEFAULT_BUDGET
from h3q.formats import codec
from h3q.formats.layout import MARKER, format_to_write
from h3q.loading.stand_ins import PRUNED
from h3q.models.dit.execution import ExecutionConfig

TEXT_TOKENS = 84
VIDEO_SHAPE = (1, 24, 32, 48, 84)  # 32,256 tokens
AUDIO_SHAPE = (1, 32, 2, 180)  # 360 tokens
TOKENS = 32_700
BLOCKS = 8
ROUNDS = 4
KINDS = ("exact", "int8")


def write_model(path, device):
    """Write a pruned INT8 transformer whose only block has the weights of ``h3q bench``'s."""
    tensors = {}
    for name, stored in random_checkpoint(replace(PRUNED, num_layers=1)).tensors.items():
        tensor = stored.load(device)
        layer = name.removesuffix(".weight")
        if not BLOCK_LINEAR.fullmatch(layer):
            tensors[name] = tensor.cpu()
            continue
        fmt = format_to_write("int8", layer, tensor.shape[1])
        tensors[f"{layer}.{MARKER}"] = torch.tensor(list(fmt.marker()), dtype=torch.uint8)
        for suffix, encoded in codec.encode(tensor, fmt).items():
            tensors[f"{layer}.{suffix}"] = encoded.cpu()
    save_file(tensors, path)


def comfyui_forwards(path, work):
    """Return ComfyUI's forward with no blocks, with its own, and with the node's for each kind of attention."""
    sys.path.insert(0, str(Path.cwd()))
    import comfy.model_management
    import comfy.sd
    from comfy.ldm.minimax.model import PackedLayout

    from h3q.comfyui.patch import patch_model

    plain = comfy.sd.load_diffusion_model(str(path))
    comfy.model_management.load_models_gpu([plain], force_full_load=True)
    model = plain.model.diffusion_model
    block = model.blocks[0]
    latents = [work.normal(*VIDEO_SHAPE), work.normal(*AUDIO_SHAPE)]
    text = work.normal(1, TEXT_TOKENS, PRUNED.hidden_size)
    timestep = torch.tensor([500.0], device=work.device)
    payload = {"layout": PackedLayout(TEXT_TOKENS, *VIDEO_SHAPE[2:], AUDIO_SHAPE[-1])}  # as the sampler passes it

    def forward(patcher, blocks):
        model.blocks = torch.nn.ModuleList([block] * blocks)
        options = patcher.model_options["transformer_options"] | {"wrappers": patcher.wrappers}
        video, _ = model(latents, timestep, text, options, minimax_payload=payload)
        return video

    forwards = {"no blocks": partial(forward, plain, 0), "ComfyUI": partial(forward, plain, BLOCKS)}
    for kind in KINDS:
        patched, notes = patch_model(plain, kind, DEFAULT_BUDGET)
        if patched is plain:
            sys.exit("\n".join(notes.lines))
        forwards[f"node {kind}"] = partial(forward, patched, BLOCKS)
    return forwards


def bench_blocks(work):
    """Return comfy-kitchen's block and h3q's for each kind of attention, as ``h3q bench`` runs them."""
    weights = work.block_weights("int8")
    x = work.normal(work.tokens, PRUNED.hidden_size)
    blocks = {"kitchen": partial(peers.kitchen_block(work, weights), x)}
    for kind in KINDS:
        blocks[f"bench {kind}"] = partial(our_block(work, weights, ExecutionConfig(attention=kind)), x)
    return blocks


@torch.inference_mode()
def main(path):
    work = Workload(PRUNED, TOKENS, torch.device("cuda", 0), ROUNDS)
    write_model(path, work.device)
    forwards = comfyui_forwards(path, work)
    results = race(forwards | bench_blocks(work), work.device, work.rounds)

    def block_ms(name):
        if name in forwards:
            return (results[name].ms - results["no blocks"].ms) / BLOCKS
        return results[name].ms

    kitchen = block_ms("kitchen")
    print(f"One block of {TOKENS:,} tokens on {torch.cuda.get_device_name(work.device)}")
    print(f"ComfyUI {block_ms('ComfyUI'):.1f} ms; kitchen in h3q bench {kitchen:.1f} ms")
    expected = forwards["ComfyUI"]().float()
    for kind in KINDS:
        node = block_ms(f"node {kind}")
        bench = block_ms(f"bench {kind}")
        difference = relative_error(forwards[f"node {kind}"]().float(), expected)
        print(
            f"{kind} attention: the node {node:.1f} ms; h3q bench {bench:.1f} ms; the node keeps "
            f"{(kitchen - node) / (kitchen - bench):.0%} of the gain over kitchen; outputs differ by {difference:.1%}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "h3.safetensors")
