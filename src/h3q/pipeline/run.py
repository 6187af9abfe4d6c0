"""One call from start to end: check the outputs, read the media, plan, download, and make the clips."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from h3q.checkpoint.kinds import LATENT_UPSCALER
from h3q.config import RANDOM_SEED
from h3q.errors import H3QError
from h3q.generators import map_items
from h3q.loading.paths import EVERYTHING, FOR_IMAGES, ModelPaths, download_components, locate_components
from h3q.pipeline import settings
from h3q.pipeline.call import Call
from h3q.pipeline.engine import Engine
from h3q.pipeline.events import Checked, Planned
from h3q.pipeline.inputs import Inputs
from h3q.pipeline.jobs import Claims, Job, Target, check_outputs, first_pass_path, list_targets
from h3q.pipeline.passes import load_passes
from h3q.pipeline.plan import DOWNLOADING
from h3q.pipeline.prepare import Prepared, largest_plan, prepare
from h3q.pipeline.preview import PreviewWriter, check_preview
from h3q.pipeline.production import Production
from h3q.pipeline.resume import LatentsSaver, resume_jobs
from h3q.pipeline.reuse import notice_other_setup, record_of
from h3q.pipeline.stage import Events, ProgressCounter, StageRunner


def run_call(engine: Engine, call: Call) -> Events[None]:
    """Yield the events of a call."""
    targets = engine.ranks.broadcast_from_main(partial(list_targets, call))
    stages = StageRunner(engine.device)
    with closing(Claims()) as claims:
        engine.ranks.broadcast_from_main(partial(_claim_outputs, call, targets, claims))
        passes = yield from accept(engine, stages, load_passes(call), len(targets))
        if call.output.dry_run and not (call.output.resume and has_all_models(passes)):  # no saved run to compare
            yield planned(passes)
            return

        last = passes[-1]
        jobs = make_jobs(engine, last, targets)
        if call.edit.upscale:
            _add_first_passes(engine, call, passes, jobs, targets)
        if call.origin:
            notice_other_setup(call.origin, jobs[0].settings)
        if call.output.resume:
            jobs = engine.ranks.broadcast_from_main(partial(resume_jobs, jobs, call.output, last.decoder_settings))
        notes = [f"seed: {seed}" for seed in dict.fromkeys(each.seed for each in targets if _draws_seed(call))]
        yield planned(passes, *notes, *job_notes(targets, jobs))
        if call.output.dry_run:
            return
        first_passes = {job.first_pass: passes[0] for job in jobs if job.first_pass and not job.is_denoised}
        yield from produce(engine, call, first_passes | dict.fromkeys(jobs, last), stages, claims)


def check_call(engine: Engine, call: Call) -> Checked:
    """Refuse a call as ``run_call`` would before any slow work, apart from its outputs, or say what it would make."""
    targets = list_targets(call)
    inputs = load_passes(call)
    passes = prepare(engine, inputs, _locate(engine, inputs), len(targets))
    request = replace(passes[-1].request, prompt=targets[0].prompt, seed=targets[0].seed)
    steps = sum(each.request.total_steps for each in passes)
    first_pass = passes[0].request if call.edit.upscale else None
    return Checked(planned(passes).plan, request, len(inputs[-1].sources.assembly.written), steps, first_pass)


def _add_first_passes(
    engine: Engine, call: Call, passes: Sequence[Prepared], jobs: Sequence[Job], targets: list[Target]
) -> None:
    """Give each job the one that makes its smaller clip, and the record of the whole call."""
    record = record_of(call, [each.models for each in passes], engine.cache.config)
    for job, first in zip(jobs, make_jobs(engine, passes[0], targets), strict=True):
        first.later_steps = job.request.total_steps
        first.saved_as = first_pass_path(job.path)
        job.first_pass = first
        job.settings |= record | {"first_pass": settings.digest(first.settings)}


def _draws_seed(call: Call) -> bool:
    return RANDOM_SEED in call.clip.seed


def _claim_outputs(call: Call, targets: list[Target], claims: Claims) -> None:
    """Refuse any output that mustn't be written, and hold the first few names unless this is a dry run."""
    for i, target in enumerate(targets):
        check_outputs(target.path, call)
        if i < Claims.MOST_AHEAD and not call.output.dry_run:
            claims.take(target.path)
    if call.output.preview:
        check_preview(call.output.preview, force=call.output.force, inputs=call.files)


def _needed_kinds(calls: Sequence[Inputs]) -> tuple[str, ...]:
    if calls[0].call.image:
        return FOR_IMAGES
    return (*EVERYTHING, LATENT_UPSCALER) if any(each.call.upscaling for each in calls) else EVERYTHING


def _locate(engine: Engine, calls: Sequence[Inputs]) -> dict[str, ModelPaths]:
    tasks = dict.fromkeys(inputs.media.task for inputs in calls)
    return {task: locate_components(engine.cache.config, _needed_kinds(calls), task) for task in tasks}


def accept(engine: Engine, stages: StageRunner, calls: Sequence[Inputs], clips: int) -> Events[list[Prepared]]:
    """Plan some calls, and fetch the models that they lack unless this is a dry run."""
    found = _locate(engine, calls)
    prepared = prepare(engine, calls, found, clips)
    lacking = [task for task, paths in found.items() if paths.downloads]
    if not lacking or calls[0].call.output.dry_run:
        return prepared
    yield planned(prepared)
    for task in lacking:
        found[task] = yield from download(engine, stages, found[task], _needed_kinds(calls), task)
    return prepare(engine, calls, found, clips)


def has_all_models(calls: Sequence[Prepared]) -> bool:
    """Return whether nothing is left to download. Until then, saved work can't be compared with some calls."""
    return not any(prepared.needs_downloads for prepared in calls)


def planned(calls: Sequence[Prepared], *notes: str) -> Planned:
    """Return the event that accepts some calls."""
    own_notes = dict.fromkeys(note for prepared in calls for note in prepared.notes)
    return Planned(largest_plan(prepared.plan for prepared in calls), (*own_notes, *notes))


def download(
    engine: Engine, stages: StageRunner, found: ModelPaths, kinds: tuple[str, ...], task: str
) -> Events[ModelPaths]:
    """Fetch the components that are still on the hub, and return where they all are."""

    def work(progress: ProgressCounter) -> ModelPaths:
        return download_components(engine.cache.config, kinds, task, progress.set)

    return stages.run_counted(DOWNLOADING, sum(found.downloads.values()), work)


def make_jobs(engine: Engine, prepared: Prepared, targets: list[Target]) -> list[Job]:
    """Return a job for each clip of a call."""
    call = prepared.inputs.call
    shared = settings.run_settings(prepared.inputs, prepared.models, prepared.plan.execution, engine.cache)
    jobs = []
    for prompt, seed, path in targets:
        if prompt not in prepared.tokens:
            raise H3QError("it has another prompt than rank 0. Give every rank the same files and command.")
        request = replace(prepared.request, prompt=prompt, seed=seed)
        tokens = prepared.tokens[prompt]
        jobs.append(Job(path, request, tokens, settings.clip_settings(request, tokens, shared), call.output.force))
    settings.check_ranks_agree(engine.ranks, [job.settings for job in jobs])
    return jobs


def job_notes(targets: Sequence[Target], jobs: Sequence[Job]) -> list[str]:
    """Return a line for each clip that an earlier run has finished or begun."""
    unfinished = {job.path for job in jobs}
    notes = [f"{target.path} is finished already" for target in targets if target.path not in unfinished]
    first_passes = [job.first_pass for job in jobs if job.first_pass and not job.steps_done]
    notes += [
        f"{job.path} goes on after step {job.steps_done} of its first pass" for job in first_passes if job.steps_done
    ]
    return notes + [f"{job.path} goes on after step {job.steps_done}" for job in jobs if job.steps_done]


def produce(
    engine: Engine, call: Call, jobs: Mapping[Job, Prepared], stages: StageRunner, claims: Claims
) -> Events[None]:
    """Make some clips, with the previews that a call asks for."""
    previews = PreviewWriter(call.output.preview if engine.ranks.is_main else None)
    with closing(LatentsSaver()) as saver, closing(previews):
        yield from map_items(previews.watch, Production(engine, jobs, stages, claims, saver).run())
