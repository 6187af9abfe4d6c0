"""Saving a run as it goes, and finding what an earlier run has already done."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from h3q.config import OutputConfig
from h3q.errors import H3QError, printable
from h3q.pipeline.clip_files import check_clip_output, main_file
from h3q.pipeline.jobs import Job
from h3q.pipeline.latents import Settings, latents_path, load_latents, save_latents
from h3q.pipeline.settings import first_difference, read_clip_settings
from h3q.sampling.samplers import SamplerState

log = logging.getLogger(__name__)


class LatentsSaver:
    """Writes latents on a thread of its own, so that the next step doesn't wait for the disk."""

    def __init__(self) -> None:
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, path: Path, state: SamplerState, settings: Settings) -> None:
        """Start writing, once the last file is written."""
        self.wait()
        self._pending = self._writer.submit(save_latents, path, state, settings)

    def wait(self) -> None:
        """Wait until the last file is written, and raise its error if it failed."""
        if self._pending:
            try:
                self._pending.result()
            except Exception:
                self._pending = None
                raise

    def close(self) -> None:
        """Finish the last file."""
        self._writer.shutdown()


def resume_jobs(jobs: list[Job], output: OutputConfig, decoders: Settings) -> list[Job]:
    """Return the jobs that are still to do, each with the state that an earlier run saved for it.

    ``decoders`` are the settings that a written clip has beyond its job's.
    """
    unfinished = []
    for job in jobs:
        saved = latents_path(job.path)
        if main_file(job.path).exists():
            difference = first_difference(job.settings | decoders, read_clip_settings(job.path))
            if difference is None and len(jobs) > 1:
                continue
            if difference and not output.force:
                raise H3QError(
                    f"{job.path} already exists, and was made with another {difference}. "
                    "Choose another name, or add --force to make it again."
                )
            check_clip_output(job.path, force=output.force or saved.exists())
            job.replaces_clip = True
        if saved.exists():
            job.state = _saved_state(saved, job, clip_is_stale=job.replaces_clip and output.force)
        unfinished.append(job)
    return unfinished


def _saved_state(path: Path, job: Job, *, clip_is_stale: bool) -> SamplerState | None:
    """Return the state in a latents file if it is the job's. The kept latents of a clip being replaced are dropped."""
    _, settings, state = load_latents(path)
    difference = first_difference(job.settings, settings)
    if difference is None:
        return state
    if clip_is_stale and state.steps_done == settings["steps"]:
        return None
    raise H3QError(
        f"{path} was made with another {difference}. Repeat its command, or start over with --force and no --resume."
    )


def announce_saved_latents(jobs: list[Job]) -> None:
    """Say which latents a run that stopped early has left, and how to go on from them."""
    for job in jobs:
        saved = latents_path(job.path)
        if job.state and saved.exists():
            how = "`h3q decode` finishes it" if job.is_denoised else "the same command with --resume goes on from there"
            log.warning("%s is kept, and %s", printable(saved), how)
