"""One clip of a command: its names on disk, the settings that define it, and how far it has got."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from h3q.checkpoint.io.stored import OpenFile
from h3q.errors import H3QError
from h3q.outputs import check_output
from h3q.pipeline.decode import check_clip_path
from h3q.pipeline.latents import Latents, latents_path, load_latents, save_latents
from h3q.pipeline.request import Request

_SAMPLE_BYTES, _SAMPLES = 2**14, 64


@dataclass
class Job:
    request: Request
    path: Path
    settings: dict[str, Any] | None = None
    latents: Latents | None = None

    @property
    def denoised(self) -> bool:
        return self.latents is not None and self.latents.steps_done == self.request.steps

    def define(self, shared: dict[str, Any], *, resume: bool) -> None:
        """``shared`` is everything else that the clip depends on. Saved latents must have been made with the same."""
        self.settings = asdict(self.request) | {"sigmas": list(self.request.sigmas or ()) or None} | shared
        if resume and (path := latents_path(self.path)).exists():
            self.latents, saved = load_latents(path)
            if changed := [name for name, value in self.settings.items() if saved.get(name) != value]:
                raise H3QError(
                    f"{path} was made with another {changed[0]}. Repeat its command, or start over with --force."
                )

    def advance(self, latents: Latents, *, save: bool) -> None:
        assert self.settings is not None
        self.latents = latents
        if save:
            save_latents(latents_path(self.path), latents, self.settings)


def make_jobs(request: Request, prompts: Sequence[str], seeds: Sequence[int], output: Path) -> list[Job]:
    jobs = []
    for i, prompt in enumerate(prompts, 1):
        for seed in dict.fromkeys(seeds):
            stem = output.stem + f"-prompt{i}" * (len(prompts) > 1) + f"-seed{seed}" * (len(set(seeds)) > 1)
            jobs.append(Job(replace(request, prompt=prompt, seed=seed), output.with_stem(stem)))
    return jobs


def unfinished(jobs: list[Job], *, force: bool, resume: bool) -> list[Job]:
    """Check each job's outputs. When several are resumed, those whose clip is there are done."""
    if resume and len(jobs) > 1 and not force:
        jobs = [job for job in jobs if not job.path.exists()]
    for job in jobs:
        check_clip_path(job.path, force=force)
        if (saved := latents_path(job.path)).exists() and not (resume or force):
            raise H3QError(f"{saved} holds an earlier run. Go on with --resume, or start over with --force.")
        check_output(saved, force=True)
    return jobs


def defined(jobs: list[Job], schedule: dict[str, Any], shared: dict[str, Any], *, resume: bool) -> list[Job]:
    for job in jobs:
        job.request = replace(job.request, **schedule)
        job.define(shared, resume=resume)
    return jobs


def fingerprint(files: Sequence[Path]) -> str:
    """Names a part by its sizes and a few samples, since hashing 20 GB would take longer than a step."""
    digest = hashlib.sha256()
    for file in map(OpenFile, files):
        digest.update(str(file.size).encode())
        for start in range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES)):
            digest.update(file.read(start, _SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def media_hash(path: Path) -> str:
    """Of every byte: retouching an uncompressed picture changes neither its size nor most samples."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
