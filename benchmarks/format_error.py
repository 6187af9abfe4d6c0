"""Each format's error on a trained model's weights and activations, as a stand-in for H3's.

python benchmarks/format_error.py [MODEL]

Every block linear of a language model is quantized and run on the inputs that it gets while reading the licence text.
"""

import statistics
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from h3q.bench.timing import float_error
from h3q.formats import codec
from h3q.formats.int8_at_use import int8_at_use
from h3q.formats.layout import WRITABLE, format_to_write
from h3q.kernels.activations import Encoding, quantize_activations_torch
from h3q.kernels.matmul import matmul_torch
from h3q.kernels.rotation import rotate
from h3q.models.linear import Linear


@torch.no_grad()
def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8").split())
    errors = {}

    def measure(module, inputs, exact):
        weight = module.weight.bfloat16()
        x = inputs[0][0].bfloat16()

        def add(label, dense, y):
            # Each token counts alike; otherwise the first one's huge activations would be the whole figure.
            by_token = (y.float() - exact[0]).norm(dim=1) / exact[0].norm(dim=1)
            errors.setdefault(label, []).append((float_error(dense, weight), float(by_token.mean())))

        for format in WRITABLE:
            fmt = format_to_write(format, "", weight.shape[1])
            tensors = codec.encode(weight, fmt)
            dense = codec.decode(tensors, fmt, weight.shape)
            add(format, dense, Linear(tensors, fmt, weight.shape)(x))
            if format in ("fp8", "nvfp4"):
                as_int8 = int8_at_use(fmt, weight.shape[1])
                codes = codec.operand(tensors, as_int8, weight.shape)
                requantized = rotate(codes.values * codes.scale[:, None], as_int8.int8_rotation)
                add(f"{format}, run as INT8", requantized, Linear(tensors, as_int8, weight.shape)(x))
            if format == "fp8":
                rows = quantize_activations_torch(x, Encoding(torch.float8_e4m3fn))
                codes = codec.operand(tensors, fmt, weight.shape)
                add("fp8, with FP8 inputs", dense, matmul_torch(rows, codes, x.dtype))

    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(measure)
    model(tokenizer(text, return_tensors="pt").input_ids[:, :512])
    print(f"{name}: {len(errors['int8'])} layers, 512 tokens; relative L2 error, median and worst layer")
    for label, pairs in errors.items():
        weights, outputs = (
            f"{statistics.median(values):6.2%} {max(values):6.2%}" for values in zip(*pairs, strict=True)
        )
        print(f"{label:<22} weight {weights}   output {outputs}")


if __name__ == "__main__":
    main(*sys.argv[1:])
