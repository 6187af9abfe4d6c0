"""The results of a check, and their forms as Markdown and as JSON. Neither names a folder, since reports are shared."""

import math
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from h3q.errors import printable
from h3q.kernels.selftest import KernelCheck

# The folders of an absolute path, in a message that another library or the system wrote.
_FOLDERS = re.compile(r"""(?<![^\s'"(=])(?:~|[A-Za-z]:)?[\\/]+(?:[^\s'"\\/]+[\\/]+)+""")
_LEGEND = (
    "Errors are relative L2 distances from the option in the second column. Video and audio are the step's "
    "predictions. A block's error is in what it adds to the clip's rows when both get the same input; blocks count "
    "from 0."
)


@dataclass(frozen=True)
class ShortcutCheck:
    """One shortcut's errors and time. Each error is a relative L2 distance from what ``against`` gives."""

    name: str  # the option that asks ``generate`` for it
    against: str
    video_error: float
    audio_error: float
    block_errors: list[float]  # of what each block adds to the clip's rows, from the same input; none for the cache
    seconds: float
    reference_seconds: float
    note: str | None = None

    @property
    def speedup(self) -> float:
        return self.reference_seconds / self.seconds

    @property
    def worst_block(self) -> int | None:
        """The index of the block with the largest error, or None if no block has one."""
        if not any(self.block_errors):
            return None
        return self.block_errors.index(max(self.block_errors))


@dataclass(frozen=True)
class StepCheck:
    """The step that was measured, and every shortcut in it."""

    model: str
    loras: list[str]
    text_encoder: str | None
    arithmetic: str  # the default's weights and attention
    blocks: str  # where they waited
    width: int
    height: int
    frames: int
    tokens: int
    step: int  # from 1
    steps: int
    sigma: float  # the video's
    seconds: float  # with no shortcut but the defaults
    shortcuts: list[ShortcutCheck]


@dataclass(frozen=True)
class CheckReport:
    """All that ``h3q check`` found."""

    versions: dict[str, str]
    device: str
    kernel_path: str
    kernels: list[KernelCheck]  # empty where none can run
    step: StepCheck | None = None
    step_failure: str | None = None  # why the model was opened, but not measured
    notes: list[str] = field(default_factory=list)

    @property
    def wrong_kernels(self) -> list[KernelCheck]:
        return [kernel for kernel in self.kernels if not kernel.passed]

    @property
    def passed(self) -> bool:
        """Whether every kernel is right and the step, if any, ran. A shortcut's error is never a failure."""
        return not self.wrong_kernels and self.step_failure is None

    def lines(self) -> list[str]:
        """Return the report as lines of Markdown."""
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        lines = [
            "### h3q check",
            "",
            f"- Versions: {versions}",
            f"- Device: {self.device}",
            f"- Kernel path: {self.kernel_path}",
            "",
            "#### Kernels",
            "",
            *self._kernel_lines(),
            "",
            "#### Shortcuts",
            "",
            *self._shortcut_lines(),
            "",
            f"Result: {self._verdict()}",
        ]
        return [printable(_without_folders(line)) for line in lines]

    def as_json(self) -> dict[str, Any]:
        """Return every figure, with each block's error."""
        report = {"passed": self.passed, **asdict(self)}
        report["kernel_path"] = _without_folders(self.kernel_path)
        if self.step_failure:
            report["step_failure"] = _without_folders(self.step_failure)
        for entry, kernel in zip(report["kernels"], self.kernels, strict=True):
            entry["passed"] = kernel.passed
            if kernel.failure:
                entry["failure"] = _without_folders(kernel.failure)
            if not math.isfinite(kernel.error):
                entry["error"] = None
        if self.step:
            for entry, shortcut in zip(report["step"]["shortcuts"], self.step.shortcuts, strict=True):
                entry["worst_block"] = shortcut.worst_block
                entry["speedup"] = shortcut.speedup
        return report

    def _kernel_lines(self) -> list[str]:
        if not self.kernels:
            return ["No kernel runs here, so none was checked. Plain PyTorch gains little or no time from a shortcut."]
        return [f"- {'ok' if kernel.passed else 'FAILED'}: {kernel.describe()}" for kernel in self.kernels]

    def _shortcut_lines(self) -> list[str]:
        if self.step_failure:
            return [f"Not measured: {self.step_failure}"]
        if self.step is None:
            return self.notes
        notes = [shortcut.note for shortcut in self.step.shortcuts if shortcut.note] + self.notes
        if self.wrong_kernels:
            notes.insert(0, "A kernel failed, so these figures may be wrong too.")
        bullets = [f"- {note}" for note in dict.fromkeys([_LEGEND, *notes])]
        return [*_describe_step(self.step), "", *_table(self.step.shortcuts), "", *bullets]

    def _verdict(self) -> str:
        if self.wrong_kernels:
            return f"FAILED, in {len(self.wrong_kernels)} of {len(self.kernels)} kernels. Please report this."
        if self.step_failure:
            return "FAILED, since the step couldn't be measured."
        return (
            f"passed; all {len(self.kernels)} kernels are right."
            if self.kernels
            else "passed, with no kernel to check."
        )


def _describe_step(step: StepCheck) -> list[str]:
    lines = [f"- Model: {step.model}; {step.arithmetic}; blocks: {step.blocks}"]
    if step.loras:
        lines.append(f"- LoRAs: {', '.join(step.loras)}")
    if step.text_encoder:
        lines.append(f"- Text encoder: {step.text_encoder}")
    lines.append(f"- Clip: {step.width}x{step.height}, {step.frames} frames, {step.tokens:,} tokens")
    lines.append(f"- Step: {step.step} of {step.steps}, at sigma {step.sigma:.3f}, in {step.seconds:.3g} s")
    return lines


def _table(shortcuts: list[ShortcutCheck]) -> list[str]:
    """Return a Markdown table whose columns also line up in a terminal."""
    header = ["Shortcut", "Against", "Video error", "Audio error", "Worst block", "Seconds", "Speed-up"]
    rows = [header, *map(_cells, shortcuts)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]


def _cells(shortcut: ShortcutCheck) -> list[str]:
    worst = "-"
    if shortcut.worst_block is not None:
        worst = f"{max(shortcut.block_errors):.2e} (block {shortcut.worst_block})"
    return [
        f"`{shortcut.name}`",
        f"`{shortcut.against}`",
        f"{shortcut.video_error:.2e}",
        f"{shortcut.audio_error:.2e}",
        worst,
        f"{shortcut.seconds:.3g}",
        f"{shortcut.speedup:.2f}x",
    ]


def _without_folders(text: str) -> str:
    """Cut each absolute path down to its file's name. The home folder goes first, since its name may have spaces."""
    home = os.path.expanduser("~")  # noqa: PTH111
    if len(Path(home).parts) > 1:
        text = text.replace(home, "~").replace(repr(home)[1:-1], "~")
    return _FOLDERS.sub("", text)
