"""Making a piece from a shot list: every shot is checked, those that changed are made, and all are joined."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from h3q import spec
from h3q.digests import short_digest
from h3q.errors import H3QError, printable
from h3q.pipeline import settings
from h3q.pipeline.arguments import Piece
from h3q.pipeline.clip_files import check_clip_output, count_frames, main_file
from h3q.pipeline.engine import Engine
from h3q.pipeline.events import Joined
from h3q.pipeline.inputs import Inputs, load_inputs
from h3q.pipeline.jobs import Claims, Job, Target
from h3q.pipeline.joining import join_shots
from h3q.pipeline.latents import Settings
from h3q.pipeline.load_sources import EarlierShot, load_sources
from h3q.pipeline.prepare import Prepared
from h3q.pipeline.preview import check_preview
from h3q.pipeline.record import read_clip_settings
from h3q.pipeline.resume import restore
from h3q.pipeline.run import accept, has_all_models, job_notes, make_jobs, planned, produce
from h3q.pipeline.shot_folder import choose_seeds, folder_of, remove_unused_latents
from h3q.pipeline.soundtrack import load_soundtrack, notice_soundtrack_length, with_soundtrack
from h3q.pipeline.stage import Events, StageRunner

log = logging.getLogger(__name__)


def run_shots(engine: Engine, piece: Piece) -> Events[None]:
    """Yield the events of each shot that has to be made, and then of joining them all."""
    ranks = engine.ranks
    stages = StageRunner(engine.device)
    first = piece.shots[0]
    with closing(Claims()) as claims:
        ranks.broadcast_from_main(partial(_claim_outputs, piece, claims))
        prepared = yield from accept(engine, stages, _load_shots(piece), len(piece.shots))
        if first.output.dry_run and not (folder_of(piece).exists() and has_all_models(prepared)):  # no earlier work
            yield planned(prepared)
            return

        seeds = ranks.broadcast_from_main(partial(choose_seeds, piece))
        targets = [Target(call.prompts[0], seed, call.path) for call, seed in zip(piece.shots, seeds, strict=True)]
        jobs = _make_jobs(engine, piece, prepared, targets)
        decoders = prepared[0].decoder_settings
        jobs, unwritten = ranks.broadcast_from_main(partial(_find_earlier_work, jobs, prepared, decoders))
        shots = dict(zip(jobs, prepared, strict=True))
        yield planned(prepared, *job_notes(targets, unwritten))
        if first.output.dry_run:
            return
        yield from produce(engine, first, {job: shots[job] for job in unwritten}, stages, claims)

        summaries = [{"prompt": job.request.prompt, "seed": job.request.seed, "id": _shot_id(job)} for job in jobs]
        comment = {"versions": settings.versions(), "shot_list": _list_id(piece), "shots": summaries} | decoders
        if ranks.is_main:
            if read_clip_settings(piece.path) != comment:
                yield from join_shots(stages, piece.path, shots, comment)
            remove_unused_latents(piece, _list_id(piece), [_shot_id(job) for job in jobs])
        yield Joined(piece.path, tuple(job.path for job in jobs))


def _list_id(piece: Piece) -> str:
    """Return what marks an output as this list's: a hash of where the list lies, as seen from the output."""
    place = piece.list_file.resolve()
    folder = piece.path.resolve().parent
    seen = os.path.relpath(place, folder) if place.drive == folder.drive else str(place)
    return short_digest(os.fsencode(seen))


def _claim_outputs(piece: Piece, claims: Claims) -> None:
    """Refuse any output that mustn't be written. Those from an earlier run of the same list may be."""
    output = piece.shots[0].output
    inputs = list(dict.fromkeys(file for call in piece.shots for file in call.files))
    inputs += filter(None, [piece.soundtrack])
    for path in (piece.path, *(call.path for call in piece.shots)):
        is_own = read_clip_settings(path).get("shot_list") == _list_id(piece)
        check_clip_output(path, force=output.force or is_own, inputs=inputs)
    folder = folder_of(piece)
    if folder.exists() and not folder.is_dir():
        raise H3QError(f"{folder} is a file, but h3q keeps the shots' latents in a folder of that name. Move it.")
    for file in inputs:
        if file.resolve().parent == folder.resolve():
            raise H3QError(f"{file} is an input, but h3q replaces the latents in that folder. Copy it elsewhere.")
    if output.preview:
        check_preview(output.preview, force=output.force, inputs=inputs)
    if not output.dry_run:
        claims.take(piece.path)


def _load_shots(piece: Piece) -> list[Inputs]:
    """Read every shot's media, and give each its part of the piece's soundtrack."""
    track = load_soundtrack(piece.soundtrack, spec.MAX_FRAMES) if piece.soundtrack else None
    shots: list[Inputs] = []
    frames = 0
    for call in piece.shots:
        assert call.shot is not None
        canvas = (shots[0].media.width, shots[0].media.height) if shots else None
        if canvas and not (call.clip.width or call.clip.height):
            call = replace(call, clip=replace(call.clip, width=canvas[0], height=canvas[1]))
        with call.naming_errors():
            sources = load_sources(call.clip, call.edit, _as_earlier_shot(shots[-1]) if call.continues_shot else None)
            if track and track.seconds * spec.FPS > frames:
                sources = with_soundtrack(sources, track, frames)
            shots.append(load_inputs(call, sources))
            size = shots[-1].media.width, shots[-1].media.height
            if canvas and size != canvas:
                raise H3QError(f"it is {size[0]}x{size[1]}, and shot 1 is {canvas[0]}x{canvas[1]}. Give all one size.")
            frames += len(sources.assembly.written)
            if frames > spec.MAX_FRAMES:
                raise H3QError("the shots so far run over 300 s, the limit. Split the list.")
    if track and piece.soundtrack:
        notice_soundtrack_length(piece.soundtrack, track, frames)
    return shots


def _as_earlier_shot(shot: Inputs) -> EarlierShot:
    assembly = shot.sources.assembly
    if assembly.written.stop != assembly.span.stop:
        raise H3QError("it continues a shot whose init-video is not 17k+5 frames long. Give that shot a video-frames.")
    return EarlierShot((shot.media.width, shot.media.height), assembly.span)


def _make_jobs(engine: Engine, piece: Piece, prepared: Sequence[Prepared], targets: Sequence[Target]) -> list[Job]:
    jobs: list[Job] = []
    for shot, target in zip(prepared, targets, strict=True):
        [job] = make_jobs(engine, shot, [target])
        if shot.inputs.call.continues_shot:
            job.earlier_shot = jobs[-1]
            job.settings["earlier_shot"] = _shot_id(jobs[-1])
        job.settings["shot_list"] = _list_id(piece)
        job.saved_as = folder_of(piece) / f"{_shot_id(job)}.mp4"
        job.replaces_clip = shot.inputs.call.output.force or main_file(job.path).exists()
        jobs.append(job)
    return jobs


def _shot_id(job: Job) -> str:
    return settings.digest(job.settings)


def _find_earlier_work(
    jobs: list[Job], prepared: Sequence[Prepared], decoders: Settings
) -> tuple[list[Job], list[Job]]:
    """Return every job with the latents that were saved for it, and those whose clip is still to be written."""
    unwritten = []
    for job, shot in zip(jobs, prepared, strict=True):
        try:
            restore(job)
        except H3QError as error:
            log.warning("%s is made again, since %s", printable(job.path), printable(str(error)))
        if not (job.is_denoised and _is_written(job, shot.inputs, decoders)):
            unwritten.append(job)
    return jobs, unwritten


def _is_written(job: Job, shot: Inputs, decoders: Settings) -> bool:
    """Return whether a shot's file is up to date. An editor may have cut it, and kept its comment."""
    written = read_clip_settings(job.path)
    is_own = written.get("shot_list") == job.settings["shot_list"]
    if not is_own or settings.first_difference(job.settings | decoders, written):
        return False
    if shot.call.clip_format.video is None:  # the piece's sound doesn't come from it
        return True
    frames = count_frames(job.path)
    wanted = len(shot.sources.assembly.written)
    if frames != wanted and not shot.call.output.force:
        raise H3QError(f"{job.path} has {frames} frames, but its shot has {wanted}. Move it away, or pass --force.")
    return frames == wanted
