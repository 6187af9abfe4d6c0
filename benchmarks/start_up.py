"""What the command costs beyond a warm run.

python benchmarks/start_up.py FOLDER [MORE OPTIONS OF h3q generate]

FOLDER comes from `full_size.py FOLDER omniref llm_nvfp4 vae vae_int8 audio_vae`. Every figure is from a new process.
The first run isn't counted: it fills the page cache, Triton's cache and Python's bytecode, as a user's first run does.
"""

import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILES = {"diffusion-model": "omniref", "llm": "llm_nvfp4", "vae": "vae_int8", "audio-vae": "audio_vae"}
PROMPT = "A fox crosses a frozen lake at dawn, and the ice creaks under it. "

# Runs the command's own options through one pipeline twice, and prints the second call's seconds by stage.
WARM_RUN = """
import json, sys, time, h3q
from h3q import config
from h3q.cli import main
from h3q.options import option_names

def twice(prompts, output, **options):
    fixed = {name: options.pop(name) for name in option_names(*config.FIXED_CONFIGS) if name in options}
    pipeline = h3q.Pipeline(**fixed | {"keep_loaded": True})
    pipeline.generate(prompts, output, **options)
    start = time.perf_counter()
    [clip] = pipeline.generate([prompts[0] + " It snows."], output, **options)
    print(json.dumps({"all": time.perf_counter() - start, **clip.seconds}))

h3q.generate = twice
main()
"""


def run(*arguments, cache="off"):
    """Run Python, and return its wall seconds, its CPU seconds and its output."""
    environment = os.environ | {"H3Q_CACHE": str(cache)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, *map(str, arguments)]
    cpu_before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    wall = time.perf_counter() - start
    if result.returncode:
        print(f"FAILED: {shlex.join(command)[:300]}\n{result.stderr[-2000:]}")
    return wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before, result


def time_the_command(folder, more, scratch):
    files = [part for option, name in FILES.items() for part in (f"--{option}", folder / f"{name}.safetensors")]
    generate = ["generate", "--model", folder, *files, "-o", scratch / "a.mp4", "--force", "--attention", "vsa-int8"]

    def command(repeats, *options):
        return run("-m", "h3q", *generate, *more, "-p", PROMPT * repeats, *options, cache=scratch / "cache")

    def show(name, figures, beyond=0.0):
        wall, cpu, _ = figures
        print(f"{name:<20}{wall:7.2f} s{cpu:7.1f} s of CPU{wall - beyond:7.2f} s beyond")

    show("first run", command(1, "--video-frames", 22))
    torch_alone = min((run("-c", "import torch") for _ in range(2)), key=lambda figures: figures[0])
    show("import torch", torch_alone, torch_alone[0])
    show("dry run", command(2, "--dry-run"), torch_alone[0])
    warm = json.loads(run("-c", WARM_RUN, *generate, *more, "-p", PROMPT * 3)[2].stdout)
    print("warm run:", ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in warm.items()))
    figures = command(4)
    show("from the shell", figures, torch_alone[0] + warm["all"])
    print(*(f"    {line}" for line in figures[2].stderr.splitlines() if " s, " in line), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        time_the_command(Path(sys.argv[1]), sys.argv[2:], Path(scratch))
