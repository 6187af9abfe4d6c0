"""A job's record, and the names of the files in its folder."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from h3q.file_status import status_if_any
from h3q.media.clip_formats import FORMATS
from h3q.pipeline.latents import latents_path
from h3q.serve.loras import LoraFolder
from h3q.serve.options import map_media

Status = Literal["queued", "in_progress", "completed", "failed"]
UNFINISHED: tuple[Status, ...] = ("queued", "in_progress")
FINISHED: tuple[Status, ...] = ("completed", "failed")


@dataclass(frozen=True)
class Job:
    """One request and how far it has got. It is stored as JSON, so a new field needs a default."""

    prompt: str
    options: dict[str, Any]  # with media by its names in the folder and LoRAs by theirs, and without the seeds
    labels: dict[str, str]  # what the client calls each input
    seeds: list[int]  # one for each clip
    output_format: str
    model: str
    quality: str
    width: int
    height: int
    frames: int
    steps: int  # of each clip
    tokens: int  # of each step
    notes: list[str]
    first_pass_steps: int = 0  # of ``steps``, those that come before upscaling
    first_pass_tokens: int = 0

    id: str = ""
    created_at: float = 0
    status: Status = "queued"
    clips_done: int = 0
    steps_done: int = 0  # of the clip in hand
    starts_without_progress: int = 0
    finished_at: float | None = None
    error: dict[str, str] | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)
    size: int = 0  # of its folder in bytes, once it has finished

    @property
    def seconds_taken(self) -> float:
        """The time in the stages of its finished clips."""
        return sum(self.stage_seconds.values())

    @property
    def has_video(self) -> bool:
        return FORMATS[f".{self.output_format}"].video is not None


@dataclass(frozen=True)
class JobFolder:
    """A job's inputs, and below them whatever the pipeline writes."""

    path: Path

    @property
    def outputs(self) -> Path:
        return self.path / "out"

    @property
    def preview(self) -> Path:
        return self.outputs / "preview.webp"

    @property
    def failure_note(self) -> Path:
        """Where a rank leaves the job's error if it has to end the server."""
        return self.path / "failure.txt"

    def preview_time(self) -> int | None:
        """Return when the preview was last replaced, if there is one."""
        status = status_if_any(self.preview)
        return status.modified_ns if status else None

    def clip(self, output_format: str, index: int) -> Path:
        """Return the path of one of the job's clips."""
        return self.outputs / f"clip-{index}.{output_format}"

    def labels(self, labels: dict[str, str]) -> dict[Path, str]:
        """Return what the client calls each input, by its path."""
        return {self.path / name: label for name, label in labels.items()}

    def call_options(self, options: dict[str, Any], lora_folder: LoraFolder) -> dict[str, Any]:
        """Return stored options as the pipeline takes them."""
        located = map_media(options, lambda _, name: self.path / name)
        if "loras" in options:
            located["loras"] = lora_folder.files(options["loras"])
        return located

    def results(self, job: Job) -> dict[str, Path]:
        """Return the files that are kept of a job's finished clips, by their variants."""
        results = {}
        for index in range(job.clips_done):
            results[str(index)] = self.clip(job.output_format, index)
            if job.options.get("keep_latents"):
                results[f"latents-{index}"] = latents_path(results[str(index)])
        return results

    def leftovers(self, job: Job) -> set[Path]:
        """Return all that the pipeline wrote but the results: saved steps, previews, and what a crash left."""
        return set(self.outputs.glob("*")) - set(self.results(job).values())

    def tidy(self, job: Job) -> None:
        """Remove the leftovers."""
        for path in self.leftovers(job):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                with suppress(OSError):  # on Windows, a client may be reading it
                    path.unlink()

    def size(self) -> int:
        """Return the bytes in the folder."""
        with suppress(FileNotFoundError):  # the job is being deleted
            return sum(path.stat().st_size for path in self.path.rglob("*") if path.is_file())
        return 0
