"""Build a miniature H3, quantize and validate it, generate a clip, and generate it again unfused and in chunks."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from h3q.console import ConsoleReporter
from h3q.demo.miniature import build_miniature
from h3q.errors import H3QError
from h3q.pipeline.pipeline import generate
from h3q.quantization.convert import quantize
from h3q.validation.run import validate

_MARK = ".h3q-demo"
_PRODUCTS = ("model", "h3_int8_convrot.safetensors", "receipt.json", "demo.mp4")


def run_demo(out: Path) -> list[str]:
    """Returns the lines of the verdict."""
    model, checkpoint, receipt, clip = (out / name for name in _PRODUCTS)
    if not (out / _MARK).exists() and (taken := [name for name in _PRODUCTS if (out / name).exists()]):
        raise H3QError(f"{out / taken[0]} exists and is not from an earlier demo. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARK).touch()
    with ConsoleReporter().stage(f"building a miniature H3 in {model}"):
        build_miniature(model)
    quantize(model / "transformer", checkpoint, force=True)
    validation = validate(checkpoint, src=model / "transformer", execute=True, receipt=receipt, force=True)
    if not validation.passed:
        raise H3QError(f"{checkpoint} failed validation, which is a fault in h3q. Please report it with {receipt}.")

    prompt = "A kettle whistles on a stove."
    run = partial(generate, prompt, model=model, diffusion_model=checkpoint, width=160, height=96, steps=4, force=True)
    fused = run(clip).latents
    with tempfile.TemporaryDirectory() as scratch:
        again = partial(run, Path(scratch) / "again.mp4", progress=False)
        others = {"fusing": again(fuse=False).latents, "chunking": again(attn_chunk_budget=1e-6).latents}
    for name, other in others.items():
        if not (torch.equal(other.video, fused.video) and torch.equal(other.audio, fused.audio)):
            raise H3QError(f"{name} changed the bits of {clip}, which is a fault in h3q. Please report it.")
    values = fused.video.numel() + fused.audio.numel()
    return [
        f"validation {validation.lines()[-1]}; see {receipt}",
        *(f"{name} left the bits unchanged: all {values:,} latent values are identical" for name in others),
        f"{clip} is ready. The weights are random, so it shows and sounds like noise.",
    ]
