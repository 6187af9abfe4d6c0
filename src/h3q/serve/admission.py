"""From a request's fields to a job that the pipeline has accepted, without waiting for the job that is running."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from h3q.errors import H3QError
from h3q.pipeline.events import Checked
from h3q.pipeline.jobs import draw_seed
from h3q.pipeline.pipeline import Pipeline
from h3q.serve.intake import MediaIntake
from h3q.serve.job import Job, JobFolder
from h3q.serve.loras import LoraFolder
from h3q.serve.notices import NoticeCollector
from h3q.serve.protocol import VideoRequest, read_request
from h3q.serve.refusals import PathHider, Refusal
from h3q.serve.settings import MAX_CLIPS, ServerSettings
from h3q.serve.store import JobStore

log = logging.getLogger(__name__)

_FEW_STEPS = (4, 8)  # of the published few-step models
_SEEDS = 2**64


@dataclass(frozen=True)
class Admission:
    """Checks requests, from any thread."""

    pipeline: Pipeline
    settings: ServerSettings
    defaults: Mapping[str, Any]  # the options that the server was started with
    store: JobStore
    lora_folder: LoraFolder
    hider: PathHider
    notices: NoticeCollector

    def admit(self, fields: dict[str, Any], folder: JobFolder, *, is_form: bool) -> Job:
        """Copy a request's media into a folder and return its job, or refuse it."""
        intake = MediaIntake(folder.path, self.settings, self.store.find_file)
        with self.notices.collecting() as notices:
            try:
                asked = read_request(fields, intake, self.lora_folder, self.defaults, is_form=is_form)
                asked, checked = self._check_steps(asked, folder)
                seeds = _seeds(asked, checked.request.seed)
            except H3QError as error:
                status = 413 if isinstance(error, Refusal) and error.status == 413 else 400
                raise Refusal(status, self.hider.hide(str(error), folder.labels(intake.labels))) from None

        notes = [self.hider.hide(notice, folder.labels(intake.labels)) for notice in notices]
        request = checked.request
        first_pass = checked.first_pass
        return Job(
            prompt=request.prompt,
            options={name: value for name, value in asked.options.items() if name != "seed"},
            labels=intake.labels,
            seeds=seeds,
            output_format=asked.output_format,
            model=asked.model,
            quality=asked.quality,
            width=request.width,
            height=request.height,
            frames=checked.frames,
            steps=checked.steps,
            tokens=request.tokens,
            notes=list(dict.fromkeys(notes)),
            first_pass_steps=first_pass.total_steps if first_pass else 0,
            first_pass_tokens=first_pass.tokens if first_pass else 0,
        )

    def _check_steps(self, asked: VideoRequest, folder: JobFolder) -> tuple[VideoRequest, Checked]:
        """Check a request. For a few-step model, take SGLang's count of sigmas for its own steps."""
        steps = asked.options.get("steps", 0)
        if asked.steps_may_count_sigmas and steps - 1 in _FEW_STEPS and "from_clip" not in asked.options:
            as_trained = replace(asked, options={key: value for key, value in asked.options.items() if key != "steps"})
            with suppress(H3QError):
                checked = self._check(as_trained, folder)
                sigmas = (checked.first_pass or checked.request).sigmas  # all of them, whatever the strength
                if sigmas and len(sigmas) == steps:
                    log.warning("num_inference_steps=%d is taken for the model's own %d forwards", steps, steps - 1)
                    return as_trained, checked
        return asked, self._check(asked, folder)

    def _check(self, asked: VideoRequest, folder: JobFolder) -> Checked:
        options = folder.call_options(asked.options, self.lora_folder)
        if options.get("seed"):
            options["seed"] = options["seed"][0]
        return self.pipeline.check(asked.prompt, folder.clip(asked.output_format, 0), **options)


def _seeds(asked: VideoRequest, default: int) -> list[int]:
    """Return a seed for each clip. Those that are -1 are drawn now, so that a restart keeps them."""
    given = asked.options.get("seed") or [default]
    seeds = list(map(draw_seed, given))
    if len(seeds) == 1:
        return [(seeds[0] + i) % _SEEDS for i in range(asked.count)]
    if len(seeds) > MAX_CLIPS or asked.count not in (1, len(seeds)):
        raise H3QError(f"there are {len(seeds)} seeds. Give one with n, or at most {MAX_CLIPS} without it.")
    return seeds
