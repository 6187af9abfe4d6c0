"""The few-step models from prompt to mp4, warm: 8 steps, 1344x768, 124 frames.

python benchmarks/full_size.py FOLDER omniref fasth3_8step llm vae vae_int8 audio_vae
python benchmarks/omniref.py FOLDER [CASE ...]

By default it runs every case. An earlier clip loads the models and compiles kernels; the timed one has a new prompt,
of a new length.
"""

import gc
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import h3q
from h3q.bench.clip import time_clip

SENTENCE = "A red fox."  # the tokenizer of full_size.py gives each of its 10 bytes a token
REFERENCE_SIDE = 1024
WARM_UP_FRAMES = 22


class Case(NamedTuple):
    """The files and settings of one timed clip."""

    transformer: str
    vae: str
    attention: str
    prompt_tokens: int = 490
    reference: bool = False


# Cases that share their files are neighbours, so that they share a pipeline.
CASES = {
    "omniref-8bit": Case("omniref", "vae_int8", "vsa-int8"),
    "omniref-8bit-reference": Case("omniref", "vae_int8", "vsa-int8", reference=True),
    "omniref": Case("omniref", "vae", "vsa"),
    "omniref-reference": Case("omniref", "vae", "vsa", reference=True),
    "v2-8bit": Case("fasth3_8step", "vae_int8", "vsa-int8", 1000),
    "v2": Case("fasth3_8step", "vae", "vsa", 1000),
}


def open_pipeline(folder, case):
    names = {"diffusion_model": case.transformer, "llm": "llm", "vae": case.vae, "audio_vae": "audio_vae"}
    files = {option: folder / f"{name}.safetensors" for option, name in names.items()}
    return h3q.Pipeline(folder, **files, qkv_order="native", progress=False)


def time_case(pipeline, case, extra_sentences=0, **size):
    """Return one clip's seconds by stage. Its reference is new too, so that no cache holds it."""
    options = {"attention": case.attention, **size}
    prompt = SENTENCE * (case.prompt_tokens // len(SENTENCE) - 1 + extra_sentences)  # time_clip adds one
    with tempfile.TemporaryDirectory() as folder:
        if case.reference:
            pixels = np.random.default_rng().integers(0, 256, (REFERENCE_SIDE, REFERENCE_SIDE, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(f"{folder}/reference.png")
            options |= {"ref_images": [f"{folder}/reference.png"], "ref_size": "match"}
        return time_clip(pipeline, prompt, **options)[0]


def main(folder, names, **size):
    pipeline = None
    loaded = None
    for index, name in enumerate(names or CASES):
        case = CASES[name]
        if loaded != (case.transformer, case.vae):
            pipeline = None
            gc.collect()
            pipeline = open_pipeline(folder, case)
            loaded = case.transformer, case.vae
        # The first warm-up has the full length, for which the audio decoder's convolutions are then planned.
        time_case(pipeline, case, 1, **size if index == 0 else size | {"video_frames": WARM_UP_FRAMES})
        seconds = time_case(pipeline, case, **size)
        print(f"{name}: {', '.join(f'{stage} {value:.2f}' for stage, value in seconds.items())}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(CASES):
        sys.exit(f"Give a folder, and any of these cases: {', '.join(CASES)}")
    main(Path(sys.argv[1]), sys.argv[2:])
