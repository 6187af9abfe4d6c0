"""Carrying out a plan: encode, denoise and decode each clip, keeping loaded what the plan says."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from h3q.models.dit.controlnet import Control
from h3q.models.dit.transformer import Transformer
from h3q.pipeline.decode import Decoder
from h3q.pipeline.decode_image import write_image
from h3q.pipeline.denoise import Denoiser
from h3q.pipeline.encode import EncodedMedia, Prompt, encode_media, encode_prompts
from h3q.pipeline.engine import LEANER_SHARES, Engine
from h3q.pipeline.events import Clip, Finished, Planned
from h3q.pipeline.jobs import Claims, Job, check_outputs
from h3q.pipeline.plan import DENOISING, LOADING, Keep, Plan
from h3q.pipeline.prepare import Prepared, largest_plan
from h3q.pipeline.preview import full_size_preview
from h3q.pipeline.resume import LatentsSaver, announce_draft, announce_saved_latents
from h3q.pipeline.stage import Events, ProgressCounter, StageRunner
from h3q.pipeline.upscale import upscale
from h3q.sampling.known import KnownStreams
from h3q.sampling.packing import TextEmbedding
from h3q.sampling.samplers import SamplerState
from h3q.sampling.windows import Span, conditions_for, cut

# How many blocks the host runs ahead of the GPU. Reading a block from disk, or an import that holds the GIL, needs
# several to hide behind.
_LEAD = 1
_LONG_LEAD = 4


class Production:
    """Makes clips that have been planned together: those of one call, or the shots of a list."""

    def __init__(
        self, engine: Engine, jobs: Mapping[Job, Prepared], stages: StageRunner, claims: Claims, saver: LatentsSaver
    ) -> None:
        self.engine = engine
        self.cache = engine.cache
        self.prepared = jobs
        self.plans = {prepared: prepared.plan for prepared in jobs.values()}
        self.unwritten = list(jobs)
        self.stages = stages
        self.claims = claims
        self.saver = saver
        self.texts: dict[Hashable, TextEmbedding] = {}
        self.media: dict[Prepared, EncodedMedia] = {}

    @property
    def _keep(self) -> Keep:
        """Which models stay loaded, which is the same in every plan."""
        return next(iter(self.plans.values())).keep

    def run(self) -> Events[None]:
        """Make every clip. When memory runs out, plan leaner and go on from the last step."""
        if not self.unwritten:
            return
        # Ranks would have to go back together, but the others are waiting for this one in the middle of a block.
        shares = () if self.engine.ranks.joined else LEANER_SHARES
        try:
            yield from self.stages.retry_leaner(self._attempt, shares)
        except BaseException:
            self.saver.close()
            announce_saved_latents(self.unwritten)
            raise
        finally:
            if self._keep is not Keep.EVERYTHING:
                self.cache.drop_all()
                self.stages.release_memory()

    def _attempt(self, share: float | None) -> Events[None]:
        """Follow the first plans, or plans for a share of the VRAM that they took."""
        if share is not None:
            for prepared in self.plans:
                planner = prepared.planner
                machine = self.engine.leaner(planner.machine, share * prepared.plan.largest_stage.peak.vram)
                self.plans[prepared] = replace(planner, machine=machine).plan(prepared.planned_for, Keep.NOTHING)
            yield Planned(largest_plan(self.plans.values()))

        waiting = [job for job in self.unwritten if not job.is_denoised]
        self._free_what_the_plan_lacks(self.unwritten[0], must_encode=not all(map(self._is_encoded, waiting)))
        if self.cache.has_transformer:  # its blocks must move to their new places before anything else takes memory
            yield from self._transformer(self.unwritten[0])
        yield from self._encode([job for job in waiting if not self._is_encoded(job)])

        if self._keep is Keep.NOTHING:  # the models don't fit together, so all clips go through one, then the other
            for job in waiting:
                yield from self._denoise(job)
                if len(waiting) > Claims.MOST_AHEAD and not job.is_first_pass:
                    self.claims.release(job.path)  # its latents now keep other runs away
            self.cache.drop_transformer()
            self.stages.release_memory()
        for job in list(self.unwritten):
            if not job.is_denoised:
                yield from self._denoise(job)
            if job.is_first_pass:
                self.unwritten.remove(job)
            else:
                yield from self._write(job)

    def _turn_to(self, prepared: Prepared) -> Plan:
        """Return the plan for a call, after freeing any weights that don't suit it."""
        plan = self.plans[prepared]
        self.stages.planned = plan.stages
        self.cache.drop_stale(prepared.models, plan)
        return plan

    def _free_what_the_plan_lacks(self, job: Job, *, must_encode: bool) -> None:
        self._turn_to(self.prepared[job])
        if self._keep is not Keep.EVERYTHING:
            self.cache.drop_text_encoder()
            self.cache.drop_decoder()
            if must_encode or all(job.is_denoised for job in self.unwritten):
                self.cache.drop_transformer()

    def _prompt(self, job: Job, window: Span) -> Prompt:
        return Prompt.of_window(job.tokens, self.prepared[job].inputs, window)

    def _is_encoded(self, job: Job) -> bool:
        return self.prepared[job] in self.media  # which comes after all the prompts

    def _encode(self, jobs: list[Job]) -> Events[None]:
        """Encode every prompt, loading each text encoder once, and then all the media."""
        if jobs and all(plan.reads_blocks_ahead for plan in self.plans.values()):
            first = self.prepared[jobs[0]]
            self.cache.before_encoding(first.models, self.plans[first])
        by_encoder: dict[int, list[Job]] = {}
        for job in jobs:
            by_encoder.setdefault(id(self.prepared[job].models.text_encoder), []).append(job)
        for group in by_encoder.values():
            prepared = self.prepared[group[0]]
            prompts = [self._prompt(job, window) for job in group for window in job.request.windows[job.windows_done :]]
            plan = self._turn_to(prepared)
            encoding = encode_prompts(self.stages, self.cache, prepared.models, plan, prompts, self.engine.ranks)
            self.texts |= yield from encoding
        for prepared in dict.fromkeys(self.prepared[job] for job in jobs):
            self.media[prepared] = yield from encode_media(self.stages, self.cache, prepared.models, prepared.inputs)

    def _transformer(self, job: Job) -> Events[Transformer]:
        """Return the transformer as a job's plan wants it, loading it or moving its blocks if need be."""
        models = self.prepared[job].models
        plan = self._turn_to(self.prepared[job])

        def load(progress: ProgressCounter) -> Transformer:
            return self.cache.load_transformer(models, plan.transformer, plan.execution, progress.advance)

        model = self.cache.transformer(models, plan.transformer)
        if model is None:
            blocks = models.loader.checkpoint.architecture.num_layers
            model = yield from self.stages.run_counted(LOADING, blocks, load)
        model.execution = plan.execution
        model.ranks = self.engine.ranks
        return model

    def _denoise(self, job: Job) -> Events[None]:
        prepared = self.prepared[job]
        call = prepared.inputs.call
        is_claimed = call.shot is not None  # with its piece's name
        if self.engine.ranks.is_main and not is_claimed and self.claims.take(job.path):
            check_outputs(job.path, call)
        transformer = yield from self._transformer(job)
        plan = self.plans[prepared]
        known = self.media[prepared].known
        if call.upscaling:
            assert prepared.models.upscaler is not None
            known = yield from upscale(self.stages, prepared.models.upscaler, plan, job, self.media[prepared])

        self.cache.before_denoising(prepared.models, replace(plan, reads_decoder_ahead=self._may_read_decoder(job)))
        yield from self.stages.run(DENOISING, self._denoise_windows(job, transformer, known))

    def _may_read_decoder(self, job: Job) -> bool:
        """Return whether the video decoder's blocks may arrive during a job's steps, and stay until they are needed."""
        call = self.prepared[job].inputs.call
        is_audio_alone = not call.image and call.clip_format.video is None
        more_to_upscale = any(
            each.request.refines and not each.is_denoised for each in self.unwritten if each is not job
        )
        every_plan_has_room = all(plan.reads_decoder_ahead for plan in self.plans.values())
        return every_plan_has_room and not (is_audio_alone or more_to_upscale)

    def _denoise_windows(self, job: Job, transformer: Transformer, known: KnownStreams) -> Events[None]:
        """Run a job's remaining windows. Each is guided by the end of the latents so far."""
        prepared = self.prepared[job]
        call = prepared.inputs.call
        models = prepared.models
        request = job.request
        media = self.media[prepared]
        reads_from_disk = prepared.planner.transformer.blocks.on_disk(self.plans[prepared].transformer.blocks) > 0
        lead = _LONG_LEAD if reads_from_disk or not models.vaes[-1].is_built else _LEAD
        denoiser = Denoiser(transformer, models.loader.checkpoint.path, (), lead)
        if request.is_image:
            denoiser = replace(denoiser, image_vae=models.video_vae)
        if self.engine.ranks.is_main and (preview_vae := models.preview_vae(call.output)):
            denoiser = replace(denoiser, preview=partial(full_size_preview, preview_vae))

        def keep(state: SamplerState) -> None:
            for snapshot in job.advance(state):
                if self.engine.ranks.is_main and not request.is_image:
                    self.saver.save(snapshot, job.settings)

        if job.latents is None:
            job.latents = job.lead_from_earlier_shot() or media.lead
        if job.state and job.state.steps_done == request.steps:  # the run stopped before it could join this window
            keep(job.state)
        while not job.is_denoised:
            window = job.window
            overlap = None
            if job.latents is not None:
                overlap = cut(job.latents, request.span, Span(window.start, window.start + request.timeline.overlap))
            denoiser = replace(
                denoiser,
                conditions=conditions_for(window, request.frames, media.conditions, overlap),
                known=known.cut(*window.inside(prepared.inputs.sources.generated)),
                control=Control(media.hint.rows(window), call.control_strength) if media.hint else None,
            )
            yield from denoiser.denoise(job, self.texts[self._prompt(job, window).key], keep)

    def _write(self, job: Job) -> Events[None]:
        assert job.latents is not None
        prepared = self.prepared[job]
        call = prepared.inputs.call
        plan = self._turn_to(prepared)
        done = partial(self._tidy_up, job)
        if call.image:
            vae = prepared.models.video_vae
            yield from write_image(self.stages, self.engine, vae, plan.decoding, job, call.image, done)
        else:
            video_vae, audio_vae = prepared.models.decoders(call.output)
            ranks = self.engine.ranks
            decoder = Decoder(self.stages, self.cache, video_vae, audio_vae, plan.decoding, ranks, call.clip_format)
            assembly = prepared.inputs.sources.assembly
            yield from decoder.write(job.path, job.latents, job.settings, assembly, force=job.replaces_clip, done=done)
            if call.output.is_draft and call.clip_format.video and ranks.is_main:
                announce_draft(job)
        yield Finished(Clip(job.path, job.request, job.latents, self.stages.seconds, plan))

    def _tidy_up(self, job: Job) -> None:
        """Remove what was saved on the way to a clip that has been written."""
        self.saver.wait()
        if self.engine.ranks.is_main and not job.request.is_image:
            for each in filter(None, (job.first_pass, job)):
                each.windows_file.unlink(missing_ok=True)
                if not self.prepared[job].inputs.call.keeps_latents:
                    each.latents_file.unlink(missing_ok=True)
        self.unwritten.remove(job)
        self.claims.release(job.path)
