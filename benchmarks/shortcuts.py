"""What each option that changes the output costs, by ``h3q compare``, on a miniature of 8 blocks over 50 steps.

python benchmarks/shortcuts.py

Formats are set against BF16 weights, and the rest against the default, INT8. It compares latents, since the mp4's
own rounding would hide the smaller errors.
"""

import tempfile
from pathlib import Path

import h3q
from h3q.demo.miniature import build_miniature

FORMATS = [{"quantize": name} for name in ("int8", "fp8", "nvfp4", "w4a8")]
OTHERS = [{"attention": kind} for kind in ("int8", "sol", "sol-int8", "vsa", "vsa-int8")]
OTHERS += [{"cache": 0.04}, {"cache": 0.08}, {"fuse": False}, {"attn_chunk_budget": 1e-6, "offload_to_cpu": True}]


def main(folder):
    build_miniature(model := folder / "model", blocks=8)
    pruned = h3q.quantize(model, folder / "pruned.safetensors", prune=True, progress=False)

    def latents(name, **options):
        options |= {"progress": "cache" in options}  # that counts the skipped steps
        size = {"width": 512, "height": 288, "video_frames": 39, "preset": "reference"}
        clip = h3q.generate("A fox.", folder / name, model=model, keep_latents=True, force=True, **size, **options)
        return clip.path.with_suffix(".latents.safetensors")

    for reference, choices in (
        (latents("bf16.mp4", quantize="none"), FORMATS),
        (latents("int8.mp4"), [{"diffusion_model": pruned}, *OTHERS]),
    ):
        for options in choices:
            print(options, "|", "; ".join(h3q.compare(reference, latents("other.mp4", **options)).lines()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
