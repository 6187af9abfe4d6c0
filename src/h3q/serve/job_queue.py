"""The line of unfinished jobs, between the threads that answer requests and the one that runs them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from h3q.serve.job import UNFINISHED, Job, JobFolder
from h3q.serve.refusals import Refusal
from h3q.serve.store import JobStore, flush_inputs
from h3q.serve.timing import ClipProgress, PaceHistory, percent_done


@dataclass
class Running:
    """The job that the worker has in hand."""

    job: Job
    cancel: threading.Event = field(default_factory=threading.Event)
    progress: ClipProgress = field(default_factory=ClipProgress)


class JobState(NamedTuple):
    """A job at one moment, with what only the running server knows about it."""

    job: Job
    progress: int
    position: int | None = None  # 0 while it runs, and 1 if it is next
    seconds_left: float | None = None  # waiting included
    stage: str | None = None
    preview_time: int | None = None


class JobQueue:
    """Changes take a lock, which may be held while the disk is written. Reading takes none, so it never waits."""

    def __init__(self, store: JobStore, limit: int) -> None:
        self.store = store
        self.paces = PaceHistory()
        self.is_closed = False  # whether the worker has gone for good
        self._limit = limit
        self._changed = threading.Condition()
        self._counting = threading.Lock()  # so that a request that becomes a job is counted exactly once
        self._arriving: set[JobFolder] = set()
        self._running: Running | None = None
        self._unfinished = {job.id: replace(job, status="queued") for job in store.page(UNFINISHED)}
        for job in self._unfinished.values():
            store.update(job)

    def __len__(self) -> int:
        return len(self._unfinished)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._unfinished

    @contextmanager
    def arrival(self) -> Iterator[JobFolder]:
        """Hold a place and a folder while a request arrives and is checked, or refuse with a 429."""
        with self.store.incoming() as folder:
            with self._counting:
                if len(self) + len(self._arriving) >= self._limit:
                    raise Refusal(429, f"the queue is full, at {self._limit} jobs. Send the request again later.")
                self._arriving.add(folder)
            try:
                yield folder
            finally:
                self._arriving.discard(folder)

    def add(self, job: Job, incoming: JobFolder) -> Job:
        """Queue a job for good, and return it with its id."""
        flush_inputs(incoming)
        with self._changed:
            job = self.store.add(job, incoming)
            with self._counting:
                self._unfinished[job.id] = job
                self._arriving.discard(incoming)
            self._changed.notify()
        return job

    def delete(self, job_id: str) -> None:
        """Forget a job, and stop it if it is running. The worker then removes its files."""
        with self._changed:
            self.store.get(job_id)
            self.store.remove_record(job_id)
            self._unfinished.pop(job_id, None)
            if self._running and self._running.job.id == job_id:
                self._running.cancel.set()
                return
        self.store.remove_files(job_id)

    def take(self, timeout: float) -> Running | None:
        """Start the job that has waited longest. Return None if none comes in time."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._unfinished, timeout):
                return None
            job = next(iter(self._unfinished.values()))
            self._running = Running(replace(job, status="in_progress"))
            return self._running

    def finish(self, job: Job) -> None:
        """Store the running job as completed or failed."""
        folder = self.store.folder(job.id)
        folder.tidy(job)
        self.store.update(replace(job, finished_at=time.time(), size=folder.size()))
        with self._changed:
            was_deleted = self._unfinished.pop(job.id, None) is None
            self._running = None
        if was_deleted:
            self.store.remove_files(job.id)
        self.store.expire()

    def states(self) -> dict[str, JobState]:
        """Return the state of each unfinished job."""
        running = self._running
        waiting = self._unfinished.copy()
        states = {}
        seconds: float | None = 0.0
        if running and waiting.pop(running.job.id, None):
            progress = running.progress
            job = running.job
            if progress.index != job.clips_done:  # it is between two clips
                progress = ClipProgress()
            seconds = progress.seconds_left(job, self.paces.expected(job))
            preview_time = self.store.folder(job.id).preview_time()
            states[job.id] = JobState(job, percent_done(job, progress), 0, seconds, progress.stage, preview_time)
        for position, job in enumerate(waiting.values(), 1):
            own = self.paces.seconds_for(job)
            seconds = None if seconds is None or own is None else seconds + own
            states[job.id] = JobState(job, percent_done(job, None), position, seconds)
        return states
