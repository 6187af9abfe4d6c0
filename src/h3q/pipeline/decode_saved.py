"""``h3q decode``: finishing a run from its saved latents."""

from pathlib import Path
from typing import Any

from h3q.checkpoint.kinds import AUDIO, VIDEO
from h3q.config import DECODE_OPTIONS, GENERATE_CONFIGS, MemoryConfig, ModelConfig, OutputConfig, PipelineConfig
from h3q.errors import H3QError, explaining_os_errors
from h3q.loading.paths import ModelPaths, locate_components
from h3q.media.clip_formats import ClipFormat, format_of
from h3q.models import tiny_vae
from h3q.options import documents_options, reject_unknown, updated
from h3q.outputs import claim_output
from h3q.paths import PathLike, user_path
from h3q.pipeline.assembly import Assembly
from h3q.pipeline.clip_files import check_clip_output
from h3q.pipeline.decode import Decoder
from h3q.pipeline.decoding_planner import Decoding, DecodingPlanner
from h3q.pipeline.display import displaying
from h3q.pipeline.engine import LEANER_SHARES, Engine
from h3q.pipeline.latents import SavedRun, check_fits_vaes, load_finished_latents
from h3q.pipeline.machine import Machine
from h3q.pipeline.plan import DECODING
from h3q.pipeline.run import download
from h3q.pipeline.stage import Events, StageRunner

_VAES = (VIDEO, AUDIO)


@documents_options(GENERATE_CONFIGS, only=DECODE_OPTIONS)
def decode(latents: PathLike, output: PathLike, **options: Any) -> Path:
    """Write the clip of a run whose latents were saved, and return its path. The latents are left in place."""
    reject_unknown("decode", options, DECODE_OPTIONS)
    source = user_path(latents)
    path = user_path(output)
    writing = updated(OutputConfig(), options)
    with explaining_os_errors():
        saved = load_finished_latents(source)
        clip_format = format_of(path, writing.crf)
        check_clip_output(path, force=writing.force, inputs=[source])
        models = updated(ModelConfig(), options)
        engine = Engine(models, updated(MemoryConfig(), options), keep_loaded=False, parallel=False)
        with claim_output(path), displaying(visible=updated(PipelineConfig(), options).progress) as display:
            found = locate_components(models, _VAES, "t2va")
            display.say(found.notes)
            display.follow(_decode(engine, found, saved, path, clip_format, writing))
            display.say([f"wrote {path}"])
    return path


def _decode(
    engine: Engine,
    found: ModelPaths,
    saved: SavedRun,
    path: Path,
    clip_format: ClipFormat,
    writing: OutputConfig,
) -> Events[None]:
    stages = StageRunner(engine.device)
    size = *saved.canvas, saved.span.frames
    draft_vae = engine.cache.opener.open_tiny_vae(writing.taesd)

    def plan_for(machine: Machine) -> Decoding:
        planner = DecodingPlanner(machine, engine.cache.opener.open_vaes(found), draft_vae)
        return planner.plan(*size, machine.left_beside(), offload=machine.offload)

    machine = engine.machine()
    first = machine.stage(DECODING, plan_for(machine).peak, "")
    if not machine.fits(first):
        raise machine.memory_error(first, ", or decode with --device cpu")
    if found.downloads:
        found = yield from download(engine, stages, found, _VAES, "t2va")
    video_vae, audio_vae = engine.cache.opener.open_vaes(found)
    check_fits_vaes(saved, video_vae, audio_vae)
    if draft_vae and saved.latents.shape.video_channels != tiny_vae.LATENT_CHANNELS:
        raise H3QError(f"{saved.path} was not made for {draft_vae.path}. Leave out --taesd.")

    def attempt(share: float | None) -> Events[None]:
        engine.cache.drop_decoder()
        allowed = machine if share is None else engine.leaner(machine, share * first.peak.vram)
        plan = plan_for(allowed).plan
        decoder = Decoder(stages, engine.cache, draft_vae or video_vae, audio_vae, plan, engine.ranks, clip_format)
        assembly = Assembly(saved.span, saved.shown_frames)
        yield from decoder.write(path, saved.latents, saved.settings, assembly, force=writing.force)

    yield from stages.retry_leaner(attempt, LEANER_SHARES)
