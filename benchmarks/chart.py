"""Draw the step times in docs/performance.md from `h3q bench --only block --json FILE`. Needs matplotlib.

python benchmarks/chart.py docs/step-time.svg FILE [FILE ...]
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

BLOCKS = 50
LABELS = {
    "kitchen INT8, INT8 attention": "comfy-kitchen, its INT8 attention",
    "diffusers BF16": "diffusers, BF16",
    "kitchen INT8": "comfy-kitchen",
    "h3q INT8, budget 0": "h3q",
    "h3q INT8, INT8 attention": "h3q, INT8 attention",
}


def main(output, *files):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "h3q", "font.family": "sans-serif"})
    figure, panels = plt.subplots(1, len(files), figsize=(10, 2.6), sharey=True, squeeze=False, layout="constrained")
    for panel, file in zip(panels[0], files, strict=True):
        run = json.loads(Path(file).read_text(encoding="utf-8"))
        (race,) = (race for race in run["races"] if race["suite"] == "block")
        seconds = {result["name"]: result["ms"] * BLOCKS / 1000 for result in race["results"]}
        colours = ["#1f6fd0" if name.startswith("h3q") else "#a8adb5" for name in LABELS]
        panel.bar_label(panel.barh(list(LABELS.values()), [seconds[n] for n in LABELS], color=colours), fmt=" %.2f")
        panel.set(title=f"{run['tokens']:,} tokens", xticks=[], xlim=(0, 1.2 * max(seconds.values())))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0, 0].invert_yaxis()
    figure.supxlabel(f"Seconds a step ({BLOCKS} times one block) on {run['kernels'].rpartition(' on ')[2]}", size=10)
    figure.savefig(output, metadata={"Date": None} if output.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
