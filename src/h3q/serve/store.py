"""The data folder: jobs in SQLite, and a folder of files for each. Only one server may have it open.

A job's files are on disk before its row, and its row is gone before its files. So whenever the process dies, every row
has its inputs, and a folder without a row is rubbish.
"""

import json
import os
import re
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from h3q.errors import H3QError
from h3q.serve.job import Job, JobFolder, Status
from h3q.serve.refusals import Refusal
from h3q.serve.settings import ServerSettings

_VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS jobs (
    id TEXT PRIMARY KEY, status TEXT NOT NULL, finished_at REAL, size INTEGER NOT NULL, record TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS by_age ON jobs (finished_at, size, id);
CREATE INDEX IF NOT EXISTS by_status ON jobs (status, id);
PRAGMA user_version = {_VERSION};
"""
_STAMP_DIGITS = 14
_OWN_FOLDER = re.compile(r"(video|incoming)_[0-9a-f]{26}")
_UNEXPIRED = "(finished_at IS NULL OR finished_at > ?)"


class JobStore:
    """Reads and writes jobs from any thread. A read never waits for a write."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._root = settings.data_dir.resolve()
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock()
        with ExitStack() as resources:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            resources.enter_context(_sole_use(self._root))
            self._writer, self._reader = self._open_database(resources)
            self._resources = resources.pop_all()
        ids = {job_id for (job_id,) in self._select("SELECT id FROM jobs")}
        self._last_stamp = max(map(_stamp_of, ids), default=0)
        self._remove_unowned_folders(ids)

    def _remove_unowned_folders(self, ids: Collection[str]) -> None:
        for path in self._root.iterdir():
            if _OWN_FOLDER.fullmatch(path.name) and path.name not in ids:
                shutil.rmtree(path, ignore_errors=True)

    def _open_database(self, resources: ExitStack) -> tuple[sqlite3.Connection, sqlite3.Connection]:
        path = self._root / "jobs.sqlite"

        def connect() -> sqlite3.Connection:
            connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            return resources.enter_context(closing(connection))

        try:
            writer = connect()
            if writer.execute("PRAGMA user_version").fetchone()[0] > _VERSION:
                raise H3QError(f"{path} was written by a newer h3q. Upgrade h3q, or choose another --data-dir.")
            writer.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
            return writer, connect()
        except sqlite3.Error as error:
            raise H3QError(f"{path} can't be opened: {error}. Move it, or choose another --data-dir.") from None

    def close(self) -> None:
        """Let another server have the folder."""
        with self._write_lock, self._read_lock:
            self._resources.close()

    def folder(self, job_id: str) -> JobFolder:
        """Return the folder of a job that exists."""
        return JobFolder(self._root / job_id)

    @contextmanager
    def incoming(self) -> Iterator[JobFolder]:
        """Yield a folder for a request's files. It is removed afterwards, unless ``add`` has taken it."""
        path = self._root / f"incoming_{secrets.token_hex(13)}"
        path.mkdir()
        try:
            yield JobFolder(path)
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def add(self, job: Job, incoming: JobFolder) -> Job:
        """Store a job whose inputs have been flushed, and return it with its id. Ids sort in order of arrival."""
        with self._write_lock:
            self._last_stamp = max(self._last_stamp + 1, time.time_ns() // 1000)
            job = replace(job, id=_new_id(self._last_stamp), created_at=time.time())
        incoming.path.rename(self.folder(job.id).path)
        try:
            _flush_folder(self._root)
            statement = "INSERT INTO jobs (status, finished_at, size, record, id) VALUES (?, ?, ?, ?, ?)"
            self._write(statement, *_row(job), flush=True)
        except Exception:
            self.remove_files(job.id)
            raise
        return job

    def update(self, job: Job) -> None:
        """Replace a job's record, unless it has been deleted."""
        statement = "UPDATE jobs SET status = ?, finished_at = ?, size = ?, record = ? WHERE id = ?"
        self._write(statement, *_row(job))

    def remove_record(self, job_id: str) -> None:
        """Forget a job."""
        self._write("DELETE FROM jobs WHERE id = ?", job_id)

    def remove_files(self, job_id: str) -> None:
        """Remove a forgotten job's folder. What Windows still holds open goes at the next start."""
        shutil.rmtree(self.folder(job_id).path, ignore_errors=True)

    def get(self, job_id: str) -> Job:
        """Return a job, or refuse with a 404."""
        rows = []
        if _OWN_FOLDER.fullmatch(job_id):
            rows = self._select(f"SELECT record FROM jobs WHERE id = ? AND {_UNEXPIRED}", job_id, self._oldest_kept())
        if not rows:
            raise Refusal(404, f"there is no job {job_id[:80]}. It may have been deleted, or have expired.")
        return Job(**json.loads(rows[0][0]))

    def page(
        self, statuses: Sequence[Status], after: str | None = None, limit: int = -1, *, newest_first: bool = False
    ) -> list[Job]:
        """Return jobs in order of arrival. ``after`` is the id to go on from, which need not exist any more."""
        comparison, order = ("<", "DESC") if newest_first else (">", "ASC")
        conditions = (
            f"status IN ({', '.join('?' * len(statuses))}) AND {_UNEXPIRED} AND (? IS NULL OR id {comparison} ?)"
        )
        statement = f"SELECT record FROM jobs WHERE {conditions} ORDER BY id {order} LIMIT ?"
        rows = self._select(statement, *statuses, self._oldest_kept(), after, after, limit)
        return [Job(**json.loads(record)) for (record,) in rows]

    def find_file(self, job_id: str, variant: str) -> Path:
        """Return one of a job's inputs, or one of a completed job's results."""
        job = self.get(job_id)
        folder = self.folder(job.id)
        if variant in job.labels:
            return folder.path / variant
        if job.status != "completed":
            cause = f"failed: {job.error['message']}" if job.error else "is not finished. Wait until it is completed."
            raise Refusal(404, f"the job {job.id} {cause}")
        results = folder.results(job)
        path = results.get({"video": "0", "latents": "latents-0"}.get(variant, variant))
        if path is None or not path.is_file():
            raise Refusal(404, f"the job {job.id} has no file {variant[:80]}. Ask for one of {', '.join(results)}.")
        return path

    def expire(self) -> None:
        """Remove finished jobs that are too old, and the oldest of those that take too much. The newest always fits."""
        rows = self._select(
            "SELECT id, finished_at, size FROM jobs WHERE finished_at IS NOT NULL ORDER BY finished_at DESC"
        )
        total = 0
        for position, (job_id, finished_at, size) in enumerate(rows):
            total += size
            if finished_at <= self._oldest_kept() or (position > 0 and total > self._settings.keep_bytes):
                self.remove_record(job_id)
                self.remove_files(job_id)

    def _oldest_kept(self) -> float:
        return time.time() - self._settings.keep_seconds

    def _select(self, statement: str, *values: object) -> list[Any]:
        with self._read_lock:
            return self._reader.execute(statement, values).fetchall()

    def _write(self, statement: str, *values: object, flush: bool = False) -> None:
        """Commit a statement, which outlasts the process. With ``flush`` it outlasts a power cut too."""
        with self._write_lock:
            try:
                self._writer.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
                self._writer.execute(statement, values)
            except sqlite3.OperationalError as error:
                raise Refusal(507, f"the server can't write its jobs: {error}. Free some space on its disk.") from None


def _new_id(stamp: int) -> str:
    """Return an id that sorts by a time in microseconds, and can't be guessed from it."""
    return f"video_{stamp:0{_STAMP_DIGITS}x}{secrets.token_hex(6)}"


def _stamp_of(job_id: str) -> int:
    return int(job_id.removeprefix("video_")[:_STAMP_DIGITS], 16)


def _row(job: Job) -> tuple[object, ...]:
    return job.status, job.finished_at, job.size, json.dumps(asdict(job)), job.id


@contextmanager
def _sole_use(root: Path) -> Iterator[None]:
    """Hold the folder against other servers. The system frees it if the process dies."""
    lock = FileLock(root / "server.lock", thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise H3QError(f"another server is using {root}. Stop it, or choose another --data-dir.") from None
    try:
        yield
    finally:
        lock.release()


def flush_inputs(folder: JobFolder) -> None:
    """Make sure that a request's files are on the disk itself."""
    for path in folder.path.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    _flush_folder(folder.path)


def _flush_folder(path: Path) -> None:
    """Flush a folder's names, on systems that can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
