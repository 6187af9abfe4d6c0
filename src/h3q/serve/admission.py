"""From a request's fields to a job that the pipeline has accepted, without waiting for the job that is running."""

import logging
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from h3q.config import RANDOM_SEED
from h3q.errors import H3QError, printable
from h3q.pipeline.events import Checked
from h3q.pipeline.pipeline import Pipeline
from h3q.serve.intake import MediaIntake
from h3q.serve.job import Job, JobFolder
from h3q.serve.loras import LoraShelf
from h3q.serve.notices import NoticeCollector
from h3q.serve.protocol import Order, read_order
from h3q.serve.refusals import PathHider, Refusal
from h3q.serve.settings import MAX_CLIPS, ServerSettings
from h3q.serve.store import JobStore

log = logging.getLogger(__name__)

_FEW_STEPS = (4, 8)  # of the published few-step models
_SEEDS = 2**64
_RANDOM_SEEDS = 2**32


@dataclass(frozen=True)
class Admission:
    """Checks requests, from any thread."""

    pipeline: Pipeline
    settings: ServerSettings
    defaults: Mapping[str, Any]  # the options that the server was started with
    store: JobStore
    shelf: LoraShelf
    hider: PathHider
    notices: NoticeCollector

    def admit(self, fields: dict[str, Any], folder: JobFolder, *, is_form: bool) -> Job:
        """Copy a request's media into a folder and return its job, or refuse it."""
        intake = MediaIntake(folder.path, self.settings, self.store.find_file)
        with self.notices.collecting() as notices:
            try:
                order = read_order(fields, intake, self.shelf, self.defaults, is_form=is_form)
                order, checked = self._check_steps(order, folder)
                seeds = _seeds(order, checked.request.seed)
            except H3QError as error:
                status = 413 if isinstance(error, Refusal) and error.status == 413 else 400
                raise Refusal(status, self.hider.hide(str(error), folder.labels(intake.labels))) from None

        notes = [self.hider.hide(printable(notice), folder.labels(intake.labels)) for notice in notices]
        request = checked.request
        first_pass = checked.first_pass
        return Job(
            prompt=request.prompt,
            options={name: value for name, value in order.options.items() if name != "seed"},
            labels=intake.labels,
            seeds=seeds,
            output_format=order.output_format,
            model=order.model,
            quality=order.quality,
            width=request.width,
            height=request.height,
            frames=checked.frames,
            steps=checked.steps,
            tokens=request.tokens,
            notes=list(dict.fromkeys(notes)),
            first_pass_steps=first_pass.total_steps if first_pass else 0,
            first_pass_tokens=first_pass.tokens if first_pass else 0,
        )

    def _check_steps(self, order: Order, folder: JobFolder) -> tuple[Order, Checked]:
        """Check an order. For a few-step model, take SGLang's count of sigmas for its own steps."""
        steps = order.options.get("steps", 0)
        if order.steps_may_count_sigmas and steps - 1 in _FEW_STEPS and "from_clip" not in order.options:
            as_trained = replace(order, options={key: value for key, value in order.options.items() if key != "steps"})
            with suppress(H3QError):
                checked = self._check(as_trained, folder)
                sigmas = (checked.first_pass or checked.request).sigmas  # all of them, whatever the strength
                if sigmas and len(sigmas) == steps:
                    log.warning("num_inference_steps=%d is taken for the model's own %d forwards", steps, steps - 1)
                    return as_trained, checked
        return order, self._check(order, folder)

    def _check(self, order: Order, folder: JobFolder) -> Checked:
        options = folder.call_options(order.options, self.shelf)
        if options.get("seed"):
            options["seed"] = options["seed"][0]
        return self.pipeline.check(order.prompt, folder.clip(order.output_format, 0), **options)


def _seeds(order: Order, default: int) -> list[int]:
    """Return a seed for each clip. Those that are -1 are drawn now, so that a restart keeps them."""
    given = order.options.get("seed") or [default]
    seeds = [secrets.randbelow(_RANDOM_SEEDS) if seed == RANDOM_SEED else seed for seed in given]
    if len(seeds) == 1:
        return [(seeds[0] + i) % _SEEDS for i in range(order.count)]
    if len(seeds) > MAX_CLIPS or order.count not in (1, len(seeds)):
        raise H3QError(f"there are {len(seeds)} seeds. Give one with n, or at most {MAX_CLIPS} without it.")
    return seeds
