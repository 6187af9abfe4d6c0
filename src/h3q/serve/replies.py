"""What the server answers: the protocol's job, list and error objects."""

import json
from http import HTTPStatus
from typing import Any, Literal
from urllib.parse import urlencode

from pydantic import BaseModel, Field
from starlette.responses import Response

from h3q import spec
from h3q.serve.intake import JOB_SCHEME
from h3q.serve.job import Job, Status
from h3q.serve.job_queue import JobState
from h3q.serve.options import map_media

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}


class VideoError(BaseModel):
    """Why a job failed."""

    code: str = Field(description="out_of_memory, generation_failed or server_error.")
    message: str


class Video(BaseModel):
    """A job."""

    id: str
    object: Literal["video"] = "video"
    model: str
    status: Status
    progress: int = Field(description="From 0 to 100. The steps are the first 90, by their work; decoding is the rest.")
    created_at: int
    completed_at: int | None
    expires_at: int | None = Field(description="At the latest; the limit on total size may remove it sooner.")
    size: str
    seconds: str = Field(description="The clip's true length.")
    quality: str
    prompt: str
    remixed_from_video_id: None = None
    error: VideoError | None

    phase: str | None = Field(description="The running job's stage, such as loading, denoising or decoding.")
    queue_position: int | None = Field(description="0 while it runs, and 1 if it is next.")
    eta_seconds: float | None = Field(description="The time left, waiting included; null until it can be estimated.")
    completed_steps: int
    total_steps: int = Field(description="The forwards of all its clips and windows.")
    seeds: list[int] = Field(description="One for each clip.")
    notes: list[str] = Field(description="What h3q changed or noticed, such as a cropped image.")
    options: dict[str, Any] = Field(description="With the prompt, a request that makes the same clips again.")
    url: str | None = Field(description="The first clip. It needs no key, until the server restarts.")
    preview_url: str | None = Field(description="An animation of the running job's estimate. It changes at each step.")
    file_name: str
    inference_time_s: float | None
    stage_durations: dict[str, float]


class VideoList(BaseModel):
    """A page of jobs."""

    object: Literal["list"] = "list"
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Deleted(BaseModel):
    """A job that is gone."""

    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True
    status: Literal["deleted"] = "deleted"


class Model(BaseModel):
    """The served model."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "h3q"
    loras: list[str] = Field(description="The names that a request may give.")
    size: str = Field(description="The canvas of a request that gives none.")
    sizes: dict[str, str] = Field(description="The canvas for each usual aspect ratio.")
    seconds: float = Field(description="The length of a JSON request that gives none.")


class ModelList(BaseModel):
    """The served models, of which there is one."""

    object: Literal["list"] = "list"
    data: list[Model]


def video_of(state: JobState, keep_seconds: float, token: str | None) -> Video:
    """Return a job as clients see it. ``token`` lets its URLs through without the key."""
    job = state.job
    query = {"token": token} if token else {}
    return Video(
        id=job.id,
        model=job.model,
        status=job.status,
        progress=state.progress,
        created_at=int(job.created_at),
        completed_at=None if job.finished_at is None else int(job.finished_at),
        expires_at=None if job.finished_at is None else int(job.finished_at + keep_seconds),
        size=f"{job.width}x{job.height}",
        seconds=f"{job.frames / spec.FPS:.6f}".rstrip("0").rstrip("."),
        quality=job.quality,
        prompt=job.prompt,
        error=VideoError(**job.error) if job.error else None,
        phase=state.stage,
        queue_position=state.position,
        eta_seconds=None if state.seconds_left is None else round(max(0, state.seconds_left), 1),
        completed_steps=job.clips_done * job.steps + job.steps_done,
        total_steps=len(job.seeds) * job.steps,
        seeds=job.seeds,
        notes=job.notes,
        options=_repeating_options(job),
        url=_url(job, "content", query) if job.status == "completed" else None,
        preview_url=_url(job, "preview", query | {"at": str(state.preview_time)}) if state.preview_time else None,
        file_name=f"{job.id}.{job.output_format}",
        inference_time_s=job.seconds_taken if job.status == "completed" else None,
        stage_durations=job.stage_seconds,
    )


def _url(job: Job, name: str, query: dict[str, str]) -> str:
    return f"/v1/videos/{job.id}/{name}?{urlencode(query)}".removesuffix("?")


def _repeating_options(job: Job) -> dict[str, Any]:
    options = map_media(job.options, lambda _, name: f"{JOB_SCHEME}{job.id}/{name}")
    seeds = [str(seed) for seed in job.seeds]  # JavaScript would round a large number
    return options | {"seed": seeds, "output_format": job.output_format}


def error_reply(status: int, message: str, code: str | None = None) -> Response:
    """Return an error in both the forms that clients read: FastAPI's ``detail`` and OpenAI's ``error``."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {"message": message, "type": kind, "code": code or HTTPStatus(status).name.lower()}
    headers = _ERROR_HEADERS.get(status, {"X-Should-Retry": "false"})  # the openai SDK's retry would repeat the job
    return Response(json.dumps({"detail": message, "error": error}), status, headers, "application/json")
