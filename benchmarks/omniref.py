"""OmniRef from prompt to mp4, with the models loaded: 8 steps, 1344x768, 124 frames.

python benchmarks/full_size.py FOLDER omniref llm vae vae_int8 audio_vae
python benchmarks/omniref.py FOLDER

An earlier clip loads the models, and the first one also lets cuDNN plan for this length.
The timed clip has a new prompt.
"""

import sys
import tempfile
import time
from pathlib import Path

import h3q


def main(folder):
    files = {name: folder / f"{name}.safetensors" for name in ("omniref", "llm", "vae", "vae_int8", "audio_vae")}
    for attention, vae, frames in (("vsa-int8", "vae_int8", 124), ("vsa-int8", "vae", 5), ("vsa", "vae", 5)):
        parts = {"diffusion_model": files["omniref"], "llm": files["llm"], "vae": files[vae]}
        pipeline = h3q.Pipeline(folder, **parts, audio_vae=files["audio_vae"], attention=attention, progress=False)
        with tempfile.TemporaryDirectory() as out:
            pipeline.generate("A hen. " * 70, f"{out}/first.mp4", video_frames=frames)
            start = time.perf_counter()
            clip = pipeline.generate("A fox. " * 70, f"{out}/second.mp4")
            stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in clip.seconds.items())
            print(f"{attention}, {vae}: {time.perf_counter() - start:.1f} s ({stages})")
        del pipeline


if __name__ == "__main__":
    main(Path(sys.argv[1]))
