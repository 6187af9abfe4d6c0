"""8-bit attention's relative L2 error against FP32 attention, beside comfy-kitchen's where it has a kernel.

python benchmarks/attention_error.py [--image FILE] [--vision-model NAME_OR_FOLDER]

With an image, it also measures every layer of a trained vision transformer on that image's real Q, K and V.
"""

import argparse
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import h3q

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.attention_cases import block_49, exact, gaussian

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KINDS = {"h3q": partial(h3q.attention, kind="int8")}
if DEVICE == "cuda" and find_spec("comfy_kitchen"):
    import comfy_kitchen

    KINDS["kitchen"] = comfy_kitchen.int8_attention


def report(label, q, k, v, mean=0.0):
    """Print each kind's error on one input, with ``mean`` taken off both results."""
    rows = slice(None, None, max(1, q.shape[2] // 2048))
    reference = exact(q[:, :, rows], k, v) - mean
    errors = (
        f"{name} {float((kind(q, k, v)[:, :, rows].double() - mean - reference).norm() / reference.norm()):6.2%}"
        for name, kind in KINDS.items()
    )
    print(f"{label:<34}", *errors, sep="   ", flush=True)


def vision_layers(name, image):
    """Return each layer's Q, K and V as a trained vision transformer reads an image."""
    from transformers import AutoModel

    pixels = torch.from_numpy(np.array(Image.open(image).convert("RGB"))).to(DEVICE) / 255
    pixels = (pixels - pixels.new_tensor([0.485, 0.456, 0.406])) / pixels.new_tensor([0.229, 0.224, 0.225])
    model = AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa").to(DEVICE)
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as spy:
        model(pixels.permute(2, 0, 1)[None])
    return [[part.bfloat16() for part in call.args[:3]] for call in spy.call_args_list]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", "--picture")
    parser.add_argument("--vision-model", default="facebook/dinov2-small")
    args = parser.parse_args()
    torch.manual_seed(0)
    for tokens in (4096, 32700, 250_000):
        report(f"Gaussian, {tokens:,} tokens", *gaussian(tokens, 2, DEVICE))
    q, k, v = gaussian(32700, 2, DEVICE)
    report("V with mean 2, FP32 output", q.float(), k.float(), (v + 2).float(), mean=2.0)
    for tokens in (4096, 32700):
        report(f"block 49 recipe, {tokens:,} tokens", *block_49(tokens, 56, DEVICE))
    for i, qkv in enumerate(vision_layers(args.vision_model, args.image) if args.image else []):
        report(f"vision layer {i}, {qkv[0].shape[2]:,} tokens", *qkv)


if __name__ == "__main__":
    main()
