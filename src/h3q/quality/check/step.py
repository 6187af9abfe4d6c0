"""Running one step of a loaded transformer in several ways: timed, or block by block beside another."""

import inspect
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from h3q.console import ConsoleReporter
from h3q.generators import finish, map_items
from h3q.kernels.elementwise import row_batches
from h3q.models.dit.block import BlockWeights
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.step_cache import StepCache
from h3q.models.dit.transformer import Transformer
from h3q.models.text_input import PromptTokens
from h3q.pipeline.denoise import ClipDenoiser, Denoiser
from h3q.pipeline.events import Progress, StepDone
from h3q.pipeline.jobs import Job
from h3q.pipeline.request import Request
from h3q.sampling.latents import Latents
from h3q.sampling.packing import TextEmbedding
from h3q.sampling.schedules import Step

_LEAD = 4  # blocks that the host may run ahead of the GPU, which is enough to hide reading them from disk
_WARM_UP_BLOCKS = 3  # as far as Sol-Attn's first sparse one
_MOST_TIMINGS = 5
_ENOUGH_SECONDS = 2.0


class Timed(NamedTuple):
    """What some work gave, and how long it took."""

    output: Latents  # on the CPU
    seconds: float


class Variant(NamedTuple):
    """A way to run the blocks."""

    execution: ExecutionConfig
    blocks: Iterable[BlockWeights]


class _StreamObserver(StepCache):
    """Takes the step cache's place to expose the residual stream. It pauses before the first block, and skips none."""

    stream: Tensor

    def run_(self, x: Tensor, blocks: Iterator[int], is_close: Callable[[Tensor], bool]) -> Iterator[int]:
        self.stream = x
        yield 0
        yield from blocks


@dataclass(frozen=True)
class StepRunner:
    """Runs one clip's steps on a loaded transformer, as the pipeline does."""

    model: Transformer
    checkpoint_path: Path
    request: Request
    text: TextEmbedding
    reporter: ConsoleReporter

    def sample(self, name: str, execution: ExecutionConfig, steps: int) -> tuple[Timed, int]:
        """Run the first steps from noise. Return the latents, and how many steps the cache skipped."""
        self.model.execution = execution
        clip = self._clip(self.model)
        finish(clip.prepare(self.request.schedule()))  # reading AdaLN's weights is not part of the time
        latest = deque([clip.start], maxlen=1)
        events = self._denoiser(self.model).denoise(self._job(), self.text, latest.append)
        steps_done = 0
        skipped = 0
        with closing(events), self.reporter.new_bars() as bars:
            bar = bars.add_task(name, total=steps)
            start = self._now()
            while steps_done < steps:
                match next(events):
                    case Progress(done=done):
                        bars.update(bar, completed=done)
                    case StepDone(step=steps_done, cached=cached):
                        skipped += cached
            seconds = self._now() - start
        return Timed(latest[0].latents, seconds), skipped

    def timed_step(self, name: str, execution: ExecutionConfig, latents: Latents, step: Step) -> Timed:
        """Return a step's prediction and its time after a warm-up. A short step's is the median of several."""
        self.model.execution = execution
        clip = self._clip(self.model)
        latents = latents.to(self.model.device)
        finish(clip.prepare(self.request.schedule()))
        with closing(clip.predict(latents, step)) as warm_up:
            list(islice(warm_up, _WARM_UP_BLOCKS))

        timings: list[float] = []
        with self.reporter.bar(f"timing {name}", self.model.architecture.num_layers) as advance:
            while len(timings) < _MOST_TIMINGS and sum(timings) < _ENOUGH_SECONDS:
                start = self._now()
                prediction = finish(map_items(lambda event: advance(1), clip.predict(latents, step)))
                timings.append(self._now() - start)
        return Timed(prediction.to("cpu"), median(timings))

    def block_errors(
        self, name: str, shortcut: Variant, reference: Variant, latents: Latents, step: Step
    ) -> list[float]:
        """Return each block's own error: both variants get the reference's input, so none inherits an earlier one's."""
        if shortcut.blocks is reference.blocks:
            first_pass, second_pass = _read_once(reference.blocks)
            reference = reference._replace(blocks=first_pass)
            shortcut = shortcut._replace(blocks=second_pass)
        latents = latents.to(self.model.device)
        exact = _StreamObserver()
        approximate = _StreamObserver()
        clip_rows = slice(-self.request.tokens, None)  # the text's rows come first, and may be far larger
        count = self.model.architecture.num_layers
        errors = []
        with (
            closing(self._clip(self._with(reference), exact).predict(latents, step)) as reference_blocks,
            closing(self._clip(self._with(shortcut), approximate).predict(latents, step)) as shortcut_blocks,
            self.reporter.bar(f"comparing {name}", count) as advance,
        ):
            next(reference_blocks)
            next(shortcut_blocks)
            before = torch.empty_like(exact.stream)
            for _ in range(count):
                before.copy_(exact.stream)
                approximate.stream.copy_(exact.stream)
                next(reference_blocks)
                next(shortcut_blocks)
                errors.append(_update_error(before[clip_rows], approximate.stream[clip_rows], exact.stream[clip_rows]))
                advance(1)
        return errors

    def _with(self, variant: Variant) -> Transformer:
        """Return a transformer that shares everything with the loaded one but the variant's blocks and execution."""
        members = {name: getattr(self.model, name) for name in inspect.get_annotations(Transformer)}
        members["blocks"] = variant.blocks
        return Transformer(self.model.architecture, self.model.dtype, variant.execution, **members)

    def _clip(self, model: Transformer, observer: _StreamObserver | None = None) -> ClipDenoiser:
        clip = ClipDenoiser(self._denoiser(model), self._job(), self.text)
        clip.cache = observer
        return clip

    def _denoiser(self, model: Transformer) -> Denoiser:
        return Denoiser(model, self.checkpoint_path, conditions=(), lead=_LEAD)

    def _job(self) -> Job:
        """Return a job that is never saved, so only its request matters."""
        return Job(Path(), self.request, PromptTokens(()), settings={})

    def _now(self) -> float:
        if self.model.device.type != "cpu":
            torch.accelerator.synchronize(self.model.device)
        return time.perf_counter()


def _read_once(blocks: Iterable[BlockWeights]) -> tuple[Iterator[BlockWeights], Iterator[BlockWeights]]:
    """Return two passes over the blocks, which must take turns. A streamed block arrives once for both."""
    waiting = []

    def first_pass() -> Iterator[BlockWeights]:
        for block in blocks:
            waiting.append(block)
            yield block

    def second_pass() -> Iterator[BlockWeights]:
        while waiting:
            yield waiting.pop()

    return first_pass(), second_pass()


def _update_error(before: Tensor, after: Tensor, reference_after: Tensor) -> float:
    """Return the relative L2 error of what a block added to the residual stream, a few rows at a time."""
    squared_error = 0.0
    squared_update = 0.0
    for rows in row_batches(before):
        reference = reference_after[rows].float()
        squared_error += float((after[rows] - reference).norm()) ** 2
        squared_update += float((reference - before[rows]).norm()) ** 2
    return math.sqrt(squared_error / max(squared_update, 1e-60))
