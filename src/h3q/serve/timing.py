"""A job's progress and time left, from its own pace and that of the jobs before it."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from h3q.pipeline.events import Event, Progress, StageDone, StageStarted
from h3q.pipeline.plan import DECODING, DENOISING, UPSCALING
from h3q.serve.job import Job

_DENOISING_SHARE = 0.9  # of a clip's progress; decoding is the rest
_EVEN_TOKENS = 20_000  # at about this length, attention takes as long as the linears
_REMEMBERED_KINDS = 64
_KIND_OPTIONS = ("attention", "sparsity", "vsa_tile", "sol_tau", "cache")


class Pace(NamedTuple):
    """The seconds that the parts of one clip take. Only a clip with ``upscale`` has a first pass."""

    setup: float = 0  # all but the parts below
    first_pass_step: float = 0
    upscaling: float = 0
    step: float = 0
    decoding: float = 0

    def of_steps(self, job: Job, done: float) -> float:
        """Return the seconds for a clip's steps after so many."""
        in_first_pass = max(0, job.first_pass_steps - done)
        return in_first_pass * self.first_pass_step + (job.steps - done - in_first_pass) * self.step

    def of_clip(self, job: Job, steps_done: int = 0) -> float:
        """Return the seconds for a whole clip, of which some steps may be saved."""
        return self.setup + self.of_steps(job, steps_done) + self.upscaling + self.decoding


@dataclass
class _Meter:
    """How much of some work is done, and its speed. The first advance isn't timed, since it may load or compile."""

    done: float = 0.0
    _timed_work: float = 0.0
    _timed_seconds: float = 0.0
    _last_advance: float | None = None
    _has_begun: bool = False

    def set(self, done: float) -> None:
        now = time.monotonic()
        if self._has_begun and done > self.done:
            if self._last_advance is not None:
                self._timed_work += done - self.done
                self._timed_seconds += now - self._last_advance
            self._last_advance = now
        self._has_begun = True
        self.done = done

    def pause(self) -> None:
        self._last_advance = None

    @property
    def unit_seconds(self) -> float | None:
        """The time for one unit of ``done``, once any has been timed."""
        return self._timed_seconds / self._timed_work if self._timed_work else None


@dataclass
class ClipProgress:
    """Follows one clip's events. Other threads only read it."""

    index: int = 0  # of the clip within its job
    first_pass_steps: int = 0
    first_pass: _Meter = field(default_factory=_Meter)  # in steps
    last_pass: _Meter = field(default_factory=_Meter)  # in steps, counted on from the first pass's
    upscaling: _Meter = field(default_factory=_Meter)  # from 0 to 1
    decoding: _Meter = field(default_factory=_Meter)  # from 0 to 1
    stage: str | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    def follow(self, event: Event) -> None:
        """Take note of an event."""
        stages = {UPSCALING: self.upscaling, DECODING: self.decoding}
        match event:
            case StageStarted():
                self.stage = event.stage
            case Progress() if event.stage == DENOISING:
                is_first_pass = self.first_pass_steps and event.done <= self.first_pass_steps
                meter = self.first_pass if is_first_pass else self.last_pass
                meter.set(event.done)
            case Progress() if event.stage in stages and event.total:
                stages[event.stage].set(event.done / event.total)
            case StageDone():
                self.stage_seconds[event.stage] = self.stage_seconds.get(event.stage, 0) + event.seconds
                for meter in (self.first_pass, self.last_pass, *stages.values()):
                    meter.pause()

    @property
    def steps_done(self) -> float:
        return max(self.first_pass.done, self.last_pass.done)

    def pace(self, job: Job, expected: Pace | None) -> Pace | None:
        """Return the pace that was expected, corrected by what has been timed. None if there is neither."""
        first_pass_step = self.first_pass.unit_seconds
        step = self.last_pass.unit_seconds
        if not (expected or first_pass_step or step):
            return None
        pace = expected or _relative_pace(job)
        # A pass that hasn't been timed is taken to be as much slower or faster than expected as the other.
        slowdown = 1.0
        if step:
            slowdown = step / pace.step
        elif first_pass_step:
            slowdown = first_pass_step / pace.first_pass_step
        return Pace(
            setup=pace.setup,
            first_pass_step=first_pass_step or slowdown * pace.first_pass_step,
            upscaling=self.upscaling.unit_seconds or pace.upscaling,
            step=slowdown * pace.step,
            decoding=self.decoding.unit_seconds or pace.decoding,
        )

    def seconds_left(self, job: Job, expected: Pace | None) -> float | None:
        """Return the time until the last of a running job's clips is written, or None if nothing has been timed."""
        pace = self.pace(job, expected)
        if pace is None:
            return None
        left = pace.of_steps(job, max(job.steps_done, self.steps_done))
        left += (1 - self.upscaling.done) * pace.upscaling + (1 - self.decoding.done) * pace.decoding
        if not self.steps_done:
            left += max(0, pace.setup - (time.monotonic() - self.started))
        return left + (len(job.seeds) - job.clips_done - 1) * pace.of_clip(job)


def percent_done(job: Job, progress: ClipProgress | None) -> int:
    """Return a job's progress, which is 100 only once it is completed. Each step counts by its work."""
    if job.status == "completed":
        return 100
    progress = progress or ClipProgress()
    work = _relative_pace(job)
    denoised = 1 - work.of_steps(job, max(job.steps_done, progress.steps_done)) / work.of_steps(job, 0)
    clip = _DENOISING_SHARE * denoised + (1 - _DENOISING_SHARE) * progress.decoding.done
    return min(99, int(round(100 * (job.clips_done + clip) / len(job.seeds), 6)))


class PaceHistory:
    """Remembers how long clips took. A new kind of clip is scaled from the latest one."""

    def __init__(self) -> None:
        self._by_kind: dict[tuple[object, ...], Pace] = {}
        self._latest: tuple[Job, Pace] | None = None

    def record(self, job: Job, progress: ClipProgress) -> None:
        """Learn from a clip that has just been written."""
        pace = progress.pace(job, None)
        if pace is None:
            return
        if self._latest is not None:  # the first clip's stages also loaded the models
            upscaling, denoising, decoding = (
                progress.stage_seconds.get(stage, 0) for stage in (UPSCALING, DENOISING, DECODING)
            )
            setup = time.monotonic() - progress.started - upscaling - denoising - decoding
            pace = pace._replace(setup=max(0, setup), upscaling=upscaling, decoding=decoding)
        self._latest = job, pace
        others = [item for item in self._by_kind.items() if item[0] != _kind(job)]
        self._by_kind = dict([*others[-_REMEMBERED_KINDS:], (_kind(job), pace)])

    def expected(self, job: Job) -> Pace | None:
        """Return the pace to expect of a job, or None before any has been timed."""
        known = self._by_kind.get(_kind(job))
        if known or self._latest is None:
            return known
        latest, pace = self._latest
        seconds_per_work = pace.step / _step_work(latest.tokens)
        pixel_ratio = _decoded_pixels(job) / _decoded_pixels(latest) if _decoded_pixels(latest) else 0
        return Pace(
            setup=pace.setup,
            first_pass_step=seconds_per_work * _step_work(job.first_pass_tokens),
            upscaling=pace.upscaling * pixel_ratio if job.first_pass_steps else 0,
            step=seconds_per_work * _step_work(job.tokens),
            decoding=pace.decoding * pixel_ratio,
        )

    def seconds_for(self, job: Job) -> float | None:
        """Return how long a waiting job will run."""
        pace = self.expected(job)
        if pace is None:
            return None
        return pace.of_clip(job, job.steps_done) + (len(job.seeds) - job.clips_done - 1) * pace.of_clip(job)


def _kind(job: Job) -> tuple[object, ...]:
    shortcuts = [job.options.get(name) for name in _KIND_OPTIONS]
    return job.tokens, job.first_pass_tokens, _decoded_pixels(job), len(job.labels), *shortcuts


def _relative_pace(job: Job) -> Pace:
    """Return the pace of a job's steps, if one of its last pass takes a second."""
    return Pace(first_pass_step=_step_work(job.first_pass_tokens) / _step_work(job.tokens), step=1)


def _step_work(tokens: int) -> float:
    return tokens * (1 + tokens / _EVEN_TOKENS)


def _decoded_pixels(job: Job) -> int:
    return job.width * job.height * job.frames if job.has_video else 0
