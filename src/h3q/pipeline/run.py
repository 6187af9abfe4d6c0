"""One call from start to end: check the outputs, read the media, plan, download, and make the clips."""

from contextlib import closing
from dataclasses import replace
from functools import partial

from h3q.config import RANDOM_SEED
from h3q.errors import H3QError
from h3q.generators import map_items
from h3q.loading.paths import EVERYTHING, ModelPaths, download_components, locate_components
from h3q.media.conditions import Media, load_media
from h3q.pipeline import settings
from h3q.pipeline.engine import Engine
from h3q.pipeline.events import Planned
from h3q.pipeline.jobs import Claims, Job, Target, check_outputs, list_targets
from h3q.pipeline.plan import DOWNLOADING
from h3q.pipeline.prepare import Prepared, prepare
from h3q.pipeline.preview import PreviewWriter, check_preview
from h3q.pipeline.production import Production
from h3q.pipeline.request import Call, check_tokens, choose_frames
from h3q.pipeline.resume import LatentsSaver, resume_jobs
from h3q.pipeline.stage import Events, ProgressCounter, StageRunner


def run_call(engine: Engine, call: Call) -> Events[None]:
    """Yield the events of a call."""
    targets = engine.ranks.broadcast_from_main(partial(list_targets, call))
    stages = StageRunner(engine.device)
    with closing(Claims()) as claims:
        if engine.ranks.is_main and not call.output.dry_run:
            for i, target in enumerate(targets):
                check_outputs(target.path, call.output, call.media.files)
                if i < Claims.MOST_AHEAD:
                    claims.take(target.path)
            if call.output.preview:
                check_preview(call.output.preview, force=call.output.force, inputs=call.media.files)

        frames = choose_frames(call.clip)
        media = load_media(call.media, call.clip.width, call.clip.height, frames, call.ref_size)
        check_tokens(media.width, media.height, frames)
        found = locate_components(engine.cache.config, EVERYTHING, media.task)
        prepared = prepare(engine, call, media, frames, found, len(targets))
        if call.output.dry_run:
            yield Planned(prepared.plan, prepared.notes)
            return
        if found.downloads:
            yield Planned(prepared.plan, prepared.notes)
            found = yield from download(engine, stages, found, EVERYTHING, media.task)
            prepared = prepare(engine, call, media, frames, found, len(targets))

        jobs = _make_jobs(engine, call, prepared, media, targets)
        yield Planned(prepared.plan, (*prepared.notes, *_job_notes(call, targets, jobs)))
        previews = PreviewWriter(call.output.preview if engine.ranks.is_main else None)
        with closing(LatentsSaver()) as saver, closing(previews):
            production = Production(engine, call, prepared, media, jobs, stages, claims, saver)
            yield from map_items(previews.watch, production.run())


def download(
    engine: Engine, stages: StageRunner, found: ModelPaths, kinds: tuple[str, ...], task: str
) -> Events[ModelPaths]:
    """Fetch the components that are still on the hub, and return where they all are."""

    def work(progress: ProgressCounter) -> ModelPaths:
        return download_components(engine.cache.config, kinds, task, progress.set)

    return stages.run_counted(DOWNLOADING, sum(found.downloads.values()), work)


def _make_jobs(engine: Engine, call: Call, prepared: Prepared, media: Media, targets: list[Target]) -> list[Job]:
    """Return a job for each clip that is still to be made."""
    models = prepared.models
    shared = settings.run_settings(models, media, prepared.plan.execution, engine.device)
    jobs = []
    for prompt, seed, path in targets:
        if prompt not in prepared.tokens:
            raise H3QError("it has another prompt than rank 0. Give every rank the same files and command.")
        request = replace(prepared.request, prompt=prompt, seed=seed)
        tokens = prepared.tokens[prompt]
        jobs.append(Job(path, request, tokens, settings.clip_settings(request, tokens, shared), call.output.force))
    settings.check_ranks_agree(engine.ranks, [job.settings for job in jobs])
    if not call.output.resume:
        return jobs
    decoders = settings.with_decoders({}, models.video_vae, models.audio_vae, call.clip_format)
    return engine.ranks.broadcast_from_main(partial(resume_jobs, jobs, call.output, decoders))


def _job_notes(call: Call, targets: list[Target], jobs: list[Job]) -> list[str]:
    notes = []
    if RANDOM_SEED in call.clip.seed:
        notes += [f"seed: {seed}" for seed in dict.fromkeys(target.seed for target in targets)]
    unfinished = {job.path for job in jobs}
    notes += [f"{target.path} is finished already" for target in targets if target.path not in unfinished]
    notes += [f"{job.path} goes on after step {job.state.steps_done}" for job in jobs if job.state]
    return notes
