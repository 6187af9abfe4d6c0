"""The HTTP routes."""

import asyncio
import errno
import logging
import tempfile
import time
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, FastAPI, Query, Request, Response, Security
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse

from h3q import __version__, spec
from h3q.config import ClipConfig
from h3q.errors import H3QError
from h3q.media.resize import canvas_for
from h3q.options import updated
from h3q.serve import body, clips, replies
from h3q.serve.admission import Admission
from h3q.serve.guards import Access, GuardMiddleware
from h3q.serve.job import FINISHED, UNFINISHED, Job, Status
from h3q.serve.job_queue import JobQueue, JobState
from h3q.serve.openapi import request_body
from h3q.serve.refusals import PathHider, Refusal
from h3q.serve.runner import failure_of
from h3q.serve.settings import MAX_PAGE, MODEL_NAME
from h3q.serve.target import default_size
from h3q.serve.timing import percent_done

log = logging.getLogger(__name__)

_FILE_CHUNK_BYTES = 2**20  # each is read on another thread, so the default 64 KiB is several times slower
_CHECKS_AT_ONCE = 4  # each may hold a body and its decoded media in memory
_SYNC_POLL_SECONDS = 0.05
_ASPECT_RATIOS = ((21, 9), (16, 9), (4, 3), (1, 1), (3, 4), (9, 16))
_KEPT_BY_BROWSERS = {"Cache-Control": "private, max-age=3600"}
_MEDIA_TYPES = {
    ".mp4": "video/mp4",
    ".mkv": "video/x-matroska",
    ".webm": "video/webm",
    ".mov": "video/quicktime",
    ".wav": "audio/wav",
    ".flac": "audio/flac",
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class Routes:
    """The handlers, whose docstrings are the API's documentation.

    Those that answer from memory or one row are async, so that they never wait for a thread.
    """

    def __init__(self, queue: JobQueue, admission: Admission, access: Access) -> None:
        self._queue = queue
        self._store = queue.store
        self._admission = admission
        self._settings = admission.settings
        self._access = access
        self._checks = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self._started_at = int(time.time())

    async def create_video(self, request: Request) -> replies.Video:
        """Check a request and queue it. Once this answers, the job outlasts a crash of the server."""
        job = await self._create(request)
        return self._video(job, self._queue.states())

    async def create_video_and_wait(self, request: Request) -> Response:
        """Queue a request, wait, and return its first clip. If the client hangs up, the job is deleted."""
        job = await self._create(request)
        while job.id in self._queue:
            if await request.is_disconnected():
                await run_in_threadpool(self._queue.delete, job.id)
            if self._queue.is_closed:
                raise Refusal(503, f"the server is stopping. Once it is back, ask for the job {job.id}.")
            await asyncio.sleep(_SYNC_POLL_SECONDS)
        job = self._store.get(job.id)
        if job.error:
            response = replies.error_reply(500, job.error["message"], job.error["code"])
        else:
            response = _file_reply(job.id, self._store.find_file(job.id, "video"))
        response.headers["X-Request-Id"] = job.id
        response.headers["X-Model"] = MODEL_NAME
        response.headers["X-Inference-Time-S"] = f"{job.seconds_taken:.3f}"
        return response

    def list_videos(
        self,
        after: Annotated[str | None, Query(description="The last id of the page before.")] = None,
        limit: Annotated[int | None, Query(ge=0, le=MAX_PAGE, description="By default, all.")] = None,
        order: Literal["asc", "desc"] = "desc",
        status: Annotated[list[Status] | None, Query(max_length=4, description="Repeatable.")] = None,
    ) -> replies.VideoList:
        """List jobs in order of arrival, by default the newest first."""
        statuses = status or [*UNFINISHED, *FINISHED]
        most = -1 if limit is None else limit + 1
        states = self._queue.states()
        jobs = self._store.page(statuses, after or None, most, newest_first=order == "desc")
        data = [self._video(job, states) for job in jobs[:limit]]
        first_id, last_id = (data[0].id, data[-1].id) if data else (None, None)
        return replies.VideoList(data=data, first_id=first_id, last_id=last_id, has_more=len(jobs) > len(data))

    async def get_video(self, video_id: str) -> replies.Video:
        """Return a job. One that has failed is a 200 too."""
        states = self._queue.states()  # first, since the job may end meanwhile
        return self._video(self._store.get(video_id), states)

    def get_content(
        self,
        video_id: str,
        variant: Annotated[str, Query(description="video, a clip's number from 0, thumbnail, or latents-N.")] = "video",
    ) -> Response:
        """Return a completed job's clip. Ranges of it may be asked for."""
        if variant != "thumbnail":
            return _file_reply(video_id, self._store.find_file(video_id, variant))
        clip = self._store.find_file(video_id, "video")
        if not self._store.get(video_id).has_video:
            raise Refusal(404, f"the job {video_id} made only audio, so it has no thumbnail.")
        return Response(clips.thumbnail(clip), headers=_KEPT_BY_BROWSERS, media_type="image/webp")

    def get_preview(self, video_id: str) -> Response:
        """Return an animated WebP of a running job's estimate, as of its last step."""
        job = self._store.get(video_id)
        try:
            return Response(self._store.folder(job.id).preview.read_bytes(), media_type="image/webp")
        except OSError:
            raise Refusal(404, f"the job {job.id} has a preview only from its first step until it ends.") from None

    def delete_video(self, video_id: str) -> replies.Deleted:
        """Delete a job and its files. A running one stops within a block."""
        self._queue.delete(video_id)
        return replies.Deleted(id=video_id)

    def list_models(self) -> replies.ModelList:
        """Return the model's name, its default canvas and length, and the LoRAs that a request may name."""
        defaults = updated(ClipConfig(), self._admission.defaults)
        size = default_size(defaults)
        sizes = {f"{across}:{down}": canvas_for(across, down, min(size)) for across, down in _ASPECT_RATIOS}
        model = replies.Model(
            id=MODEL_NAME,
            created=self._started_at,
            loras=list(self._admission.lora_folder.listing()),
            size="{}x{}".format(*size),
            sizes={ratio: f"{width}x{height}" for ratio, (width, height) in sizes.items()},
            seconds=(defaults.video_frames or spec.DEFAULT_FRAMES) / spec.FPS,
        )
        return replies.ModelList(data=[model])

    async def health(self) -> dict[str, str]:
        """Say that the server is up. It needs no key."""
        return {"status": "ok"}

    async def _create(self, request: Request) -> Job:
        is_form = body.content_type(request.headers) != body.JSON
        limit = self._settings.max_request_bytes
        with self._queue.arrival() as folder:
            with tempfile.TemporaryFile(dir=folder.path) as file:
                await body.receive_body(request, file, limit)
                async with self._checks, body.fields_of(request.headers, file, limit) as fields:
                    job = await run_in_threadpool(self._admission.admit, fields, folder, is_form=is_form)
            return await run_in_threadpool(self._queue.add, job, folder)

    def _video(self, job: Job, states: dict[str, JobState]) -> replies.Video:
        if job.status in UNFINISHED and job.id in states:
            state = states[job.id]
        else:
            state = JobState(job, percent_done(job, None))
        return replies.video_of(state, self._settings.keep_seconds, self._access.token(job.id))


def _file_reply(job_id: str, path: Path) -> Response:
    media_type = _MEDIA_TYPES.get(path.suffix, "application/octet-stream")
    name = f"{job_id}-{path.name}".replace("-clip-0", "")
    reply = FileResponse(path, 200, _KEPT_BY_BROWSERS, media_type, filename=name, content_disposition_type="inline")
    reply.chunk_size = _FILE_CHUNK_BYTES
    return reply


def _page_routes() -> APIRouter:
    """Return the routes of the page's files, which are read once."""
    router = APIRouter(include_in_schema=False)
    files = {file.name: file.read_bytes() for file in (resources.files("h3q.serve") / "page").iterdir()}

    @router.get("/page/{name}")
    async def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=_MEDIA_TYPES.get(Path(name).suffix))

    @router.get("/")
    async def page() -> Response:
        return await page_file("index.html")

    @router.get("/docs")
    async def docs() -> Response:
        return await page_file("docs.html")

    return router


async def _answer_error(hider: PathHider, request: Request, error: Exception) -> Response:
    match error:
        case Refusal():
            return replies.error_reply(error.status, str(error))
        case HTTPException():
            return replies.error_reply(error.status_code, f"{error.detail}. The routes are listed at /docs.")
        case RequestValidationError():
            first = error.errors()[0]
            return replies.error_reply(400, f"{first['loc'][1]} is not valid. {first['msg']}.")
        case H3QError():
            return replies.error_reply(400, hider.hide(str(error), {}))
        case OSError() if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return replies.error_reply(507, "the server's disk is full. Delete some jobs, or free some space on it.")
    failure = failure_of(error)
    log.error("%s", failure)
    return replies.error_reply(500, failure.message, failure.code)


def create_app(queue: JobQueue, admission: Admission) -> FastAPI:
    """Return the application. FastAPI's own pages of docs are left out, since they load scripts from other sites."""
    access = Access(admission.settings.api_key)
    routes = Routes(queue, admission, access)
    app = FastAPI(title="h3q", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    key = [Security(HTTPBearer(auto_error=False))] if admission.settings.api_key else []  # only to document it
    api = APIRouter(prefix="/v1", dependencies=key, responses={"4XX": {"description": "`detail` says what is wrong."}})
    a_file: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"video/mp4": {}}}}}
    api.post("/videos", openapi_extra=request_body())(routes.create_video)
    api.post("/videos/sync", openapi_extra=request_body(), **a_file)(routes.create_video_and_wait)
    api.get("/videos")(routes.list_videos)
    api.get("/videos/{video_id}")(routes.get_video)
    api.get("/videos/{video_id}/content", **a_file)(routes.get_content)
    api.get("/videos/{video_id}/preview", response_class=Response)(routes.get_preview)
    api.delete("/videos/{video_id}")(routes.delete_video)
    api.get("/models")(routes.list_models)
    app.include_router(api)
    app.get("/health")(routes.health)
    app.include_router(_page_routes())
    for kind in (H3QError, HTTPException, RequestValidationError, OSError, Exception):
        app.add_exception_handler(kind, partial(_answer_error, admission.hider))
    app.add_middleware(GuardMiddleware, access=access)
    return app
