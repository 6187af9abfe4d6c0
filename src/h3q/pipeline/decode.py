"""The decoding stage: from finished latents to a clip. If one stream is unusable, the other is still saved."""

import json
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from torch import Tensor

from h3q import spec
from h3q.arithmetic import ceil_div
from h3q.errors import H3QError, printable
from h3q.media.clip_formats import ClipFormat
from h3q.media.write import fit_audio, write_audio
from h3q.models import video_decoder
from h3q.models.audio_vae import decode_audio
from h3q.models.component import Component
from h3q.outputs import atomic_write
from h3q.pipeline.clip_files import main_file, writing_clip
from h3q.pipeline.latents import Settings
from h3q.pipeline.model_cache import ModelCache
from h3q.pipeline.plan import DECODING, DecodingPlan
from h3q.pipeline.settings import with_decoders
from h3q.pipeline.stage import Events, ProgressCounter, StageRunner
from h3q.runtime.distributed import ParallelGroup
from h3q.sampling.latents import Latents

log = logging.getLogger(__name__)


class _UnusableVideo(Exception):
    """The video can't be decoded, as opposed to written. Its argument says why."""


@dataclass(frozen=True)
class Decoder:
    """Decodes and writes clips. Every rank decodes its share of the tiles, and rank 0 writes."""

    stages: StageRunner
    cache: ModelCache
    video_vae: Component
    audio_vae: Component
    plan: DecodingPlan
    ranks: ParallelGroup
    clip_format: ClipFormat

    def write(
        self,
        path: Path,
        latents: Latents,
        settings: Settings,
        *,
        force: bool,
        on_written: Callable[[], None] = lambda: None,
    ) -> Events[None]:
        """Write one clip, with ``settings`` in its comment. ``on_written`` is called before any further event."""

        def work(progress: ProgressCounter) -> None:
            with closing(self._video_chunks(latents.video, settings["frames"], progress)) as chunks:
                if self.ranks.is_main:
                    self._write_streams(path, latents, chunks, settings, force=force)
                else:
                    _discard(chunks)
            on_written()

        def audio_work(progress: ProgressCounter) -> None:
            if self.ranks.is_main:
                self._write_audio_alone(path, latents, settings, force=force)
            on_written()

        if self.clip_format.video is None:
            return self.stages.run_counted(DECODING, 1, audio_work)
        return self.stages.run_counted(DECODING, self._block_runs(latents), work)

    def _write_audio_alone(self, path: Path, latents: Latents, settings: Settings, *, force: bool) -> None:
        audio, fault = self._try_audio(latents.audio, settings["frames"])
        if audio is None:
            raise H3QError(fault)
        with atomic_write(path, force=force) as partial:
            write_audio(partial, audio, json.dumps(self._with_decoders(settings)), self.clip_format)
        _warn_if_silent(path, audio)

    def _with_decoders(self, settings: Settings) -> Settings:
        return with_decoders(settings, self.video_vae, self.audio_vae, self.clip_format)

    def _write_streams(
        self, path: Path, latents: Latents, chunks: Iterator[Tensor], settings: Settings, *, force: bool
    ) -> None:
        audio, audio_fault = self._try_audio(latents.audio, settings["frames"])
        if audio is not None:  # otherwise the clip mustn't pass for finished when a run is resumed
            settings = self._with_decoders(settings)
        size = _clip_size(latents)
        colours: set[int] = set()
        try:
            with writing_clip(path, self.clip_format, size, audio, json.dumps(settings), force=force) as write_chunk:
                for chunk in chunks:
                    write_chunk(chunk)
                    if len(colours) <= 1:
                        colours |= {int(extreme) for extreme in chunk.aminmax()}
        except _UnusableVideo as fault:
            rescue = "" if audio is None else f" The audio alone is saved as {_rescue_audio(main_file(path), audio)}."
            raise H3QError(f"{fault}{rescue}") from fault
        if audio is None:
            raise H3QError(f"{audio_fault} The video is saved without audio as {path}.")
        if len(colours) == 1:
            log.warning("the video of %s is blank; `h3q validate` can check the model's files", printable(path))
        _warn_if_silent(path, audio)

    def _try_audio(self, latents: Tensor, frames: int) -> tuple[Tensor | None, str]:
        """Return the audio's samples, or None and the reason."""
        if not latents.isfinite().all():
            return None, _non_finite("audio")
        try:
            return fit_audio(decode_audio(self.audio_vae, latents, self.stages.device), frames), ""
        except H3QError as fault:
            return None, str(fault)

    def _video_chunks(self, latents: Tensor, frames: int, progress: ProgressCounter) -> Generator[Tensor, None, None]:
        if not latents.isfinite().all():
            raise _UnusableVideo(_non_finite("video"))
        try:
            blocks = self.cache.decoder_blocks(self.video_vae, self.plan.blocks, lambda: progress.advance(0))
            yield from video_decoder.decode_video(
                self.video_vae, blocks, latents, frames, self.plan.tiles_at_once, self.ranks, progress.advance
            )
        except H3QError as fault:
            raise _UnusableVideo(str(fault)) from fault

    def _block_runs(self, latents: Latents) -> int:
        """Return how many times this rank runs one of the decoder's blocks."""
        width, height = _clip_size(latents)
        tiles = self.ranks.partition(video_decoder.tile_count(self.video_vae, height, width))[self.ranks.rank]
        passes = ceil_div(tiles.stop - tiles.start, self.plan.tiles_at_once)
        chunks = max(1, latents.shape.frames // spec.CHUNK_LATENTS)
        return int(chunks * passes * self.video_vae.model.config.decoder_num_layers)


def _clip_size(latents: Latents) -> tuple[int, int]:
    return latents.shape.width * spec.PIXELS_PER_LATENT, latents.shape.height * spec.PIXELS_PER_LATENT


def _warn_if_silent(path: Path, audio: Tensor) -> None:
    if audio.min() == audio.max():
        log.warning("the audio of %s is silent; `h3q validate` can check the model's files", printable(path))


def _non_finite(stream: str) -> str:
    return f"the {stream}'s latents hold NaN or infinity, so the transformer or a LoRA may be damaged. Validate them."


def _discard(chunks: Iterator[Tensor]) -> None:
    try:
        for _ in chunks:
            pass
    except _UnusableVideo as fault:
        raise H3QError(str(fault)) from fault


def _rescue_audio(clip: Path, audio: Tensor) -> Path:
    """Write a WAV beside the clip's place, under a name that no file has, and return its path."""
    for attempt in count(1):
        path = clip.with_name(f"{clip.stem}.wav" if attempt == 1 else f"{clip.stem}-{attempt}.wav")
        if not (path.exists() or path.is_symlink()):
            break
    with atomic_write(path, force=False) as partial:
        write_audio(partial, audio)
    return path
