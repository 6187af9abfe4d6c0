"""ComfyUI's own real-width INT8 blocks with and without the h3q node, beside what ``h3q bench`` shows.

cd ComfyUI; python PATH/TO/benchmarks/comfyui_node.py

A block's time is a forward with four of them, less one with none, divided by four.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from full_size import PRUNED, write_transformer

from h3q.bench import peers
from h3q.bench.suites import our_block
from h3q.bench.timing import race
from h3q.bench.workload import Workload
from h3q.comfyui.nodes import H3QModel
from h3q.models.dit.execution import ExecutionConfig

BLOCKS, FRAMES, TEXT, AUDIO = 4, 32, 84, 180  # 32,700 tokens


@torch.inference_mode()
def main(path):
    sys.path.insert(0, str(Path.cwd()))
    import comfy.model_management
    import comfy.sd

    write_transformer(path, replace(PRUNED, num_layers=BLOCKS))
    plain, device = comfy.sd.load_diffusion_model(str(path)), torch.device("cuda", 0)
    comfy.model_management.load_models_gpu([plain], force_full_load=True)
    work, empty = Workload(PRUNED, 32_700, device, 3), plain.clone()
    for i in range(BLOCKS):
        empty.set_model_patch_replace(lambda given, original: given, "dit", "double_block", i)
    latents, text = [work.normal(1, 24, FRAMES, 48, 84), work.normal(1, 32, 2, AUDIO)], work.normal(1, TEXT, 5376)

    def forward(patcher):
        options = patcher.model_options["transformer_options"] | {"wrappers": patcher.wrappers}
        return plain.model.diffusion_model(latents, torch.tensor([500.0], device=device), text, options)

    weights, x = work.block_weights("int8"), work.normal(work.tokens, PRUNED.hidden_size)
    contenders = {"none": partial(forward, empty), "ComfyUI": partial(forward, plain)}
    contenders["kitchen"] = partial(peers.kitchen_block(work, weights), x)
    for kind in ("exact", "int8"):
        contenders[f"node {kind}"] = partial(forward, H3QModel().patch(plain, kind, 2.0)[0])
        contenders[kind] = partial(our_block(work, weights, ExecutionConfig(attention=kind)), x)
    ms = {name: result.ms for name, result in race(contenders, device, work.rounds).items()}
    theirs, expected = (ms["ComfyUI"] - ms["none"]) / BLOCKS, forward(plain)[0].float()
    for kind in ("exact", "int8"):
        ours, video = (ms[f"node {kind}"] - ms["none"]) / BLOCKS, contenders[f"node {kind}"]()[0]
        print(
            f"{kind} attention: ComfyUI {theirs:.1f} ms, with the node {ours:.1f}; in bench {ms['kitchen']:.1f} and "
            f"{ms[kind]:.1f}; {(theirs - ours) / (ms['kitchen'] - ms[kind]):.0%} of the gain; "
            f"outputs differ by {(video - expected).norm() / expected.norm():.1%}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "h3.safetensors")
