"""The loop that takes jobs from the queue, makes their clips, and records each step."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from h3q.console import ConsoleReporter
from h3q.errors import H3QError
from h3q.pipeline.events import Event, Finished, Planned, StepDone
from h3q.serve.job import Job
from h3q.serve.job_queue import JobQueue, Running
from h3q.serve.loras import LoraFolder
from h3q.serve.notices import NoticeCollector
from h3q.serve.refusals import PathHider
from h3q.serve.runner import ClipCall, Failure, Runner, failure_of
from h3q.serve.timing import ClipProgress

MAX_STARTS_WITHOUT_PROGRESS = 10  # after which a job is taken for what keeps killing the server

_IDLE_SECONDS = 0.5


@dataclass
class Worker:
    """Runs one job at a time."""

    queue: JobQueue
    runner: Runner
    lora_folder: LoraFolder
    hider: PathHider
    notices: NoticeCollector
    console: ConsoleReporter
    _last_plan_notes: tuple[str, ...] = field(default=(), init=False)

    def run(self, should_go_on: Callable[[], bool]) -> None:
        """Run jobs as they come. If the process is stopped in the middle of one, it stays in the queue."""
        while should_go_on():
            running = self.queue.take(_IDLE_SECONDS)
            if running:
                self._run_job(running)
            else:
                self.runner.idle()
                self.queue.store.expire()

    def _run_job(self, running: Running) -> None:
        self._record(running, starts_without_progress=running.job.starts_without_progress + 1)
        with self.notices.collecting(other_threads=True) as notices:
            try:
                failure = self._earlier_failure(running.job) or self._make_clips(running)
            except (KeyboardInterrupt, SystemExit):
                self._record(running, status="queued", starts_without_progress=0)
                raise

        job = running.job
        labels = self.queue.store.folder(job.id).labels(job.labels)
        notes = [*job.notes, *(self.hider.hide(notice, labels) for notice in notices)]
        job = replace(job, status="completed", notes=list(dict.fromkeys(notes)))
        if running.cancel.is_set():
            self.console.say(f"{job.id} is deleted")
        elif failure:
            error = {"code": failure.code, "message": self.hider.hide(failure.message, labels)}
            job = replace(job, status="failed", error=error)
            self.console.say(f"{job.id} failed: {failure}")
        else:
            self.console.say(f"{job.id} is completed, in {job.seconds_taken:.1f} s")
        self.queue.finish(job)
        if failure:
            self.runner.recover()

    def _earlier_failure(self, job: Job) -> Failure | None:
        """Return why a job that has ended the server before must not run again."""
        note = self.queue.store.folder(job.id).failure_note
        if note.exists():
            code, _, message = note.read_text(encoding="utf-8", errors="replace").partition("\n")
            return Failure(code, message)
        if job.starts_without_progress > MAX_STARTS_WITHOUT_PROGRESS:
            cause = f"the server died {MAX_STARTS_WITHOUT_PROGRESS} times at the same step of this job"
            return Failure("server_error", f"{cause}, perhaps for lack of memory. Ask for a smaller clip.")
        return None

    def _make_clips(self, running: Running) -> Failure | None:
        folder = self.queue.store.folder(running.job.id)
        while running.job.clips_done < len(running.job.seeds) and not running.cancel.is_set():
            job = running.job
            has_saved_work = bool(folder.leftovers(job))
            failure, was_planned = self._make_clip(running)
            if failure and has_saved_work and not was_planned:
                note = "the job started again, since its saved steps didn't fit the restarted server"
                self._record(running, steps_done=0, notes=[*job.notes, note])
                folder.tidy(job)
                failure, _ = self._make_clip(running)
            if failure:
                return failure
            folder.tidy(running.job)
        return None

    def _make_clip(self, running: Running) -> tuple[Failure | None, bool]:
        """Make a job's next clip, from its last saved step. Return any failure, and whether it got past its checks."""
        job = running.job
        folder = self.queue.store.folder(job.id)
        try:
            options = folder.call_options(job.options, self.lora_folder)
        except H3QError as error:
            return failure_of(error), False
        # The latents are kept until the clip is recorded, so that no moment is without one or the other.
        options |= {"seed": job.seeds[job.clips_done], "resume": True, "keep_latents": True, "preview": folder.preview}
        call = ClipCall(job.prompt, folder.clip(job.output_format, job.clips_done), options, folder.failure_note)
        running.progress = ClipProgress(job.clips_done, job.first_pass_steps)
        was_planned = False

        def on_event(event: Event) -> None:
            nonlocal was_planned
            running.progress.follow(event)
            match event:
                case Planned():
                    was_planned = True
                    self._say_what_is_new(event.notes)
                case StepDone():
                    self._record(running, steps_done=event.step, steps=event.steps, starts_without_progress=0)
                case Finished():
                    self._record_clip(running)

        failure = self.runner.run(call, running.cancel, on_event)
        return failure, was_planned

    def _record_clip(self, running: Running) -> None:
        job = running.job
        progress = running.progress
        self.queue.paces.record(job, progress)
        seconds = dict(job.stage_seconds)
        for stage, taken in progress.stage_seconds.items():
            seconds[stage] = seconds.get(stage, 0) + taken
        self._record(running, clips_done=job.clips_done + 1, steps_done=0, stage_seconds=seconds)

    def _record(self, running: Running, **changes: Any) -> None:
        running.job = replace(running.job, **changes)
        with suppress(H3QError):  # if the disk is full, the pipeline will say so
            self.queue.store.update(running.job)

    def _say_what_is_new(self, notes: tuple[str, ...]) -> None:
        for note in notes:
            if note not in self._last_plan_notes:
                self.console.say(note)
        self._last_plan_notes = notes
