"""The public API for making clips and images: ``Pipeline``, ``generate``, ``upscale`` and ``image``."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from h3q import config
from h3q.errors import H3QError, explaining_os_errors
from h3q.models.dit.execution import with_shortcuts
from h3q.options import documents_options, option_names, reject_unknown, updated
from h3q.paths import PathLike, user_path
from h3q.pipeline.arguments import CallParser, Piece
from h3q.pipeline.call import Call
from h3q.pipeline.display import displaying
from h3q.pipeline.engine import Engine
from h3q.pipeline.events import JOINING, Cancelled, Checked, Event, Finished, Joined, Planned, StageDone, StepDone
from h3q.pipeline.plan import DECODING
from h3q.pipeline.record import read_record
from h3q.pipeline.run import check_call, run_call
from h3q.pipeline.shots import run_shots

_CONSTRUCTOR_CONFIGS = (*config.FIXED_CONFIGS, *config.CHANGEABLE_CONFIGS)
_CALL_CONFIGS = (*config.CALL_CONFIGS, *config.CHANGEABLE_CONFIGS)
_UPSCALE_CONFIGS = (*config.GENERATE_CONFIGS, config.UpscaleConfig)
_IMAGE_CONFIGS = (*config.GENERATE_CONFIGS, config.ImageConfig)
_FIXED = frozenset(option_names(*config.FIXED_CONFIGS))
_UPSCALE_CALL_OPTIONS = [name for name in config.UPSCALE_OPTIONS if name not in _FIXED]
_IMAGE_CALL_OPTIONS = [name for name in config.IMAGE_OPTIONS if name not in _FIXED]
_POLL_SECONDS = 0.1

Prompts = str | Sequence[str] | None  # None if ``shots`` or ``from_clip`` gives them
Cancel = threading.Event | None


class Pipeline:
    """H3's models, which stay loaded from one call to the next as far as memory allows.

    Calls from several threads take turns.
    """

    @documents_options(_CONSTRUCTOR_CONFIGS)
    def __init__(self, model: PathLike | None = None, **options: Any) -> None:
        """Check the options. No file is opened until the first call."""
        reject_unknown("Pipeline", options, option_names(*_CONSTRUCTOR_CONFIGS))
        behaviour = updated(config.PipelineConfig(), options)
        shortcuts = updated(config.ShortcutConfig(), options)
        self._parser = CallParser(updated(config.AdapterConfig(), options), shortcuts)
        self._engine = Engine(
            updated(config.ModelConfig(), {"model": model, **options}),
            updated(config.MemoryConfig(), options),
            keep_loaded=behaviour.keep_loaded,
            parallel=behaviour.parallel,
        )
        with_shortcuts(self._engine.exact, shortcuts)  # refuses an unknown kind or tile now
        self._shows_progress = behaviour.progress and self._engine.ranks.is_main
        self._turn = threading.Lock()
        self._checking = threading.Lock()
        self._reader: threading.Thread | None = None  # the thread that holds the running call's latest event
        self.device = self._engine.device

    @documents_options(_CALL_CONFIGS)
    def generate(self, prompt: Prompts, output: PathLike, *, cancel: Cancel = None, **options: Any) -> Any:
        """Generate a clip with audio for each prompt and seed.

        With several, each clip's name gains ``-promptN`` or ``-seedN``. LoRAs and shortcuts that are given here replace
        the constructor's for this call. If ``cancel`` is set, it stops within a block and raises ``H3QError``.

        It returns a ``Clip``; a list of them if ``prompt`` or ``seed`` is a sequence; ``Joined`` for ``shots``; or the
        ``Plan`` of a dry run.
        """
        return self._finish(self._parse(prompt, output, options), prompt, options, cancel)

    @documents_options(_UPSCALE_CONFIGS, only=_UPSCALE_CALL_OPTIONS)
    def upscale(
        self, clip: PathLike, output: PathLike, prompt: Prompts = None, *, cancel: Cancel = None, **options: Any
    ) -> Any:
        """Enlarge a video or saved latents, refine the result, and keep the sound. The rest is as for ``generate``.

        The prompt is by default the one that h3q saved in the clip.
        """
        return self._finish(self._parse_upscale(clip, prompt, output, options), prompt, options, cancel)

    @documents_options(_IMAGE_CONFIGS, only=_IMAGE_CALL_OPTIONS)
    def image(self, prompt: Prompts, output: PathLike, *, cancel: Cancel = None, **options: Any) -> Any:
        """Make a PNG, JPEG or WebP with H3-Image, for each prompt and seed. The rest is as for ``generate``."""
        return self._finish(self._parse_image(prompt, output, options), prompt, options, cancel)

    def _finish(self, call: Call | Piece, prompt: Prompts, options: Mapping[str, Any], cancel: Cancel) -> Any:
        """Run a call to its end, showing its events, and return what ``generate`` does."""
        is_dry_run = bool(options.get("dry_run"))
        clips = []
        with (
            closing(self._events(call, cancel)) as events,
            displaying(visible=self._shows_progress, show_plan=not is_dry_run) as display,
        ):
            for event in events:
                display.show(event)
                match event:
                    case Planned() if is_dry_run:
                        return event.plan
                    case Finished():
                        clips.append(event.clip)
                    case Joined():
                        return event
                    case Cancelled():
                        is_image = isinstance(call, Call) and call.image
                        remedy = "" if is_image else " Repeat it with resume=True to go on."
                        raise H3QError(f"the run for {call.path} was cancelled.{remedy}")
        is_single = not _is_collection(prompt) and not _is_collection(options.get("seed"))
        return clips[0] if is_single else clips

    @documents_options(_CALL_CONFIGS)
    def stream(
        self, prompt: Prompts, output: PathLike, *, cancel: Cancel = None, **options: Any
    ) -> Generator[Event, None, None]:
        """Do what ``generate`` does, and yield an event for each thing that happens. It draws no bars.

        Work goes on only while the events are read. Closing the iterator, or setting ``cancel``, stops within a block.
        The models stay loaded, and ``resume=True`` goes on from the last finished step.
        """
        return self._events(self._parse(prompt, output, options), cancel)

    @documents_options(_UPSCALE_CONFIGS, only=_UPSCALE_CALL_OPTIONS)
    def stream_upscale(
        self, clip: PathLike, output: PathLike, prompt: Prompts = None, *, cancel: Cancel = None, **options: Any
    ) -> Generator[Event, None, None]:
        """Do what ``upscale`` does, and yield events as ``stream`` does."""
        return self._events(self._parse_upscale(clip, prompt, output, options), cancel)

    @documents_options(_IMAGE_CONFIGS, only=_IMAGE_CALL_OPTIONS)
    def stream_image(
        self, prompt: Prompts, output: PathLike, *, cancel: Cancel = None, **options: Any
    ) -> Generator[Event, None, None]:
        """Do what ``image`` does, and yield events as ``stream`` does."""
        return self._events(self._parse_image(prompt, output, options), cancel)

    @documents_options(_CALL_CONFIGS)
    def check(self, prompt: Prompts, output: PathLike, **options: Any) -> Checked:
        """Refuse a request as ``generate`` would before any slow work, or say what it would make.

        It doesn't wait for a call that is running, and doesn't look at what the output's name holds.
        """
        call = self._parse(prompt, output, options)
        if isinstance(call, Piece):
            raise H3QError("check takes no shots. Give generate dry_run=True to check a shot list.")
        with self._checking, explaining_os_errors():
            return check_call(self._engine.for_checks(), call)

    def _parse(self, prompt: Prompts, output: PathLike, options: Mapping[str, Any]) -> Call | Piece:
        _check_names("generate", options, option_names(*_CALL_CONFIGS))
        with explaining_os_errors():
            return self._parser.parse(_as_tuple(prompt), user_path(output), options)

    def _parse_upscale(self, clip: PathLike, prompt: Prompts, output: PathLike, options: Mapping[str, Any]) -> Call:
        _check_names("upscale", options, _UPSCALE_CALL_OPTIONS)
        with explaining_os_errors():
            return self._parser.parse_upscale(user_path(clip), _as_tuple(prompt), user_path(output), options)

    def _parse_image(self, prompt: Prompts, output: PathLike, options: Mapping[str, Any]) -> Call:
        _check_names("image", options, _IMAGE_CALL_OPTIONS)
        with explaining_os_errors():
            return self._parser.parse_image(_as_tuple(prompt), user_path(output), options)

    def _events(self, call: Call | Piece, cancel: Cancel) -> Generator[Event, None, None]:
        cancel = cancel or threading.Event()
        with self._taking_turn(cancel) as has_turn:
            if has_turn:
                work = run_shots(self._engine, call) if isinstance(call, Piece) else run_call(self._engine, call)
                with explaining_os_errors(), closing(work) as events:
                    for event in events:
                        self._reader = threading.current_thread()
                        yield event
                        self._reader = None
                        if self._should_stop(event, cancel):
                            break
                    else:
                        return
        yield Cancelled()

    @contextmanager
    def _taking_turn(self, cancel: threading.Event) -> Iterator[bool]:
        """Wait for any other call to end. Yield False if this one is cancelled first."""
        if self._reader is threading.current_thread():
            raise H3QError("this thread has not finished reading an earlier stream. Read it to its end, or close it.")
        is_alone = not self._engine.ranks.joined
        while not (is_alone and cancel.is_set()):
            if self._turn.acquire(timeout=_POLL_SECONDS):
                try:
                    yield True
                finally:
                    self._reader = None
                    self._turn.release()
                return
        yield False

    def _should_stop(self, event: Event, cancel: threading.Event) -> bool:
        """Return whether to stop after an event. Ranks can agree on that only between steps."""
        ranks = self._engine.ranks
        if ranks.joined:
            return isinstance(event, StepDone) and any(ranks.all_gather_object(cancel.is_set()))
        clip_is_written = isinstance(event, StageDone) and event.stage in (DECODING, JOINING)  # which must be said
        return cancel.is_set() and not clip_is_written


@documents_options(config.GENERATE_CONFIGS)
def generate(prompt: Prompts, output: PathLike, **options: Any) -> Any:
    """Make a ``Pipeline`` and call its ``generate``. Each model is freed as soon as the call has no more use for it."""
    pipeline, others = _for_one_call("generate", options, option_names(*config.GENERATE_CONFIGS))
    return pipeline.generate(prompt, output, **others)


@documents_options(_UPSCALE_CONFIGS, only=config.UPSCALE_OPTIONS)
def upscale(clip: PathLike, output: PathLike, prompt: Prompts = None, **options: Any) -> Any:
    """Make a ``Pipeline`` and call its ``upscale``."""
    pipeline, others = _for_one_call("upscale", options, config.UPSCALE_OPTIONS)
    return pipeline.upscale(clip, output, prompt, **others)


@documents_options(_IMAGE_CONFIGS, only=config.IMAGE_OPTIONS)
def image(prompt: Prompts, output: PathLike, **options: Any) -> Any:
    """Make a ``Pipeline`` and call its ``image``."""
    pipeline, others = _for_one_call("image", options, config.IMAGE_OPTIONS)
    return pipeline.image(prompt, output, **others)


def _for_one_call(command: str, options: Mapping[str, Any], known: Sequence[str]) -> tuple[Pipeline, dict[str, Any]]:
    """Return a pipeline that keeps no model longer than it must, and the options that are left for its call."""
    reject_unknown(command, options, [*known, "cancel"])
    fixed = {name: value for name, value in options.items() if name in _FIXED}
    if options.get("from_clip") is not None:
        with explaining_os_errors():
            fixed = read_record(user_path(options["from_clip"]), command).model_options | fixed
    others = {name: value for name, value in options.items() if name not in _FIXED}
    return Pipeline(**{"keep_loaded": False, **fixed}), others


def _check_names(command: str, options: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in options.keys() & _FIXED:
        raise H3QError(f"{name} can't change from call to call. Give it to Pipeline() instead.")
    reject_unknown(command, options, known)


def _as_tuple(prompt: Any) -> tuple[str, ...]:
    if prompt is None:
        return ()
    return tuple(prompt) if _is_collection(prompt) else (prompt,)


def _is_collection(value: object) -> bool:
    """Return whether a prompt or seed is several. A NumPy array with no axes is one."""
    return hasattr(value, "__iter__") and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0
