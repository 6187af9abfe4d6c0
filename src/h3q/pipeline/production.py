"""Carrying out a plan: encode, denoise and decode each clip, keeping loaded what the plan says."""

from dataclasses import replace

from h3q.media.conditions import Media
from h3q.models.dit.transformer import Transformer
from h3q.pipeline.decode import Decoder
from h3q.pipeline.denoise import Denoiser
from h3q.pipeline.encode import encode_conditions, encode_prompts
from h3q.pipeline.engine import LEANER_SHARES, Engine
from h3q.pipeline.events import Clip, Finished, Planned
from h3q.pipeline.jobs import Claims, Job, check_outputs
from h3q.pipeline.latents import latents_path
from h3q.pipeline.plan import DENOISING, LOADING, Keep, Plan
from h3q.pipeline.prepare import Prepared
from h3q.pipeline.request import Call
from h3q.pipeline.resume import LatentsSaver, announce_saved_latents
from h3q.pipeline.stage import Events, ProgressCounter, StageRunner
from h3q.sampling.packing import EncodedCondition, TextEmbedding
from h3q.sampling.samplers import SamplerState

# How many blocks the host runs ahead of the GPU. A block that is read from disk needs several to hide behind.
_LEAD = 1
_LEAD_FROM_DISK = 4


class Production:
    """Makes the clips of a call that has been planned."""

    def __init__(
        self,
        engine: Engine,
        call: Call,
        prepared: Prepared,
        media: Media,
        jobs: list[Job],
        stages: StageRunner,
        claims: Claims,
        saver: LatentsSaver,
    ) -> None:
        self.engine = engine
        self.cache = engine.cache
        self.call = call
        self.prepared = prepared
        self.models = prepared.models
        self.plan = prepared.plan
        self.media = media
        self.unwritten = list(jobs)
        self.stages = stages
        self.claims = claims
        self.saver = saver
        self.encoded: tuple[dict[str, TextEmbedding], list[EncodedCondition]] | None = None

    def run(self) -> Events[None]:
        """Make every clip. When memory runs out, plan leaner and go on from the last step."""
        # Ranks would have to go back together, but the others are waiting for this one in the middle of a block.
        shares = () if self.engine.ranks.joined else LEANER_SHARES
        try:
            yield from self.stages.retry_leaner(self._attempt, shares)
        except BaseException:
            self.saver.close()
            announce_saved_latents(self.unwritten)
            raise
        finally:
            if self.plan.keep is not Keep.EVERYTHING:
                self.cache.drop_all()
                self.stages.release_memory()

    def _attempt(self, share: float | None) -> Events[None]:
        """Follow the first plan, or one for a share of the VRAM that it took."""
        if share is not None:
            planner = self.prepared.planner
            machine = self.engine.leaner(planner.machine, share * self.prepared.plan.largest_stage.peak.vram)
            self.plan = replace(planner, machine=machine).plan(self.prepared.request, Keep.NOTHING)
            yield Planned(self.plan)
        yield from self._follow(self.plan)

    def _follow(self, plan: Plan) -> Events[None]:
        self.stages.planned = plan.stages
        waiting = [job for job in self.unwritten if not job.is_denoised]
        self._free_what_the_plan_lacks(plan)
        if self.cache.has_transformer:  # its blocks must move to their new places before anything else takes memory
            yield from self._transformer(plan)
        if waiting and self.encoded is None:
            prompts = [job.tokens for job in waiting]
            texts = yield from encode_prompts(self.stages, self.cache, self.models, plan, prompts, self.media)
            conditions = yield from encode_conditions(self.stages, self.cache, self.models, self.media)
            self.encoded = texts, conditions

        if plan.keep is Keep.NOTHING:  # the models don't fit together, so all the clips go through one, then the other
            for job in waiting:
                yield from self._denoise(job, plan)
                if len(waiting) > Claims.MOST_AHEAD:
                    self.claims.release(job.path)  # its latents now keep other runs away
            self.cache.drop_transformer()
            self.stages.release_memory()
        for job in list(self.unwritten):
            if not job.is_denoised:
                yield from self._denoise(job, plan)
            yield from self._write(job, plan)

    def _free_what_the_plan_lacks(self, plan: Plan) -> None:
        if self.cache.is_empty:
            return
        self.cache.drop_stale(self.models, plan.text_layers, plan.decoding.blocks)
        if plan.keep is not Keep.EVERYTHING:
            self.cache.drop_text_encoder()
            self.cache.drop_decoder()
            if self.encoded is None or all(job.is_denoised for job in self.unwritten):
                self.cache.drop_transformer()

    def _transformer(self, plan: Plan) -> Events[Transformer]:
        """Return the transformer as the plan wants it, loading it or moving its blocks if need be."""

        def load(progress: ProgressCounter) -> Transformer:
            return self.cache.load_transformer(self.models, plan.transformer, plan.execution, progress.advance)

        model = self.cache.transformer(self.models, plan.transformer)
        if model is None:
            blocks = self.models.loader.checkpoint.architecture.num_layers
            model = yield from self.stages.run_counted(LOADING, blocks, load)
        model.execution = plan.execution
        model.ranks = self.engine.ranks
        return model

    def _denoise(self, job: Job, plan: Plan) -> Events[None]:
        assert self.encoded is not None
        texts, conditions = self.encoded
        is_main = self.engine.ranks.is_main
        if is_main and self.claims.take(job.path):
            check_outputs(job.path, self.call.output, self.call.media.files)

        def save(state: SamplerState) -> None:
            job.state = state
            if is_main:
                self.saver.save(latents_path(job.path), state, job.settings)

        transformer = yield from self._transformer(plan)
        reads_from_disk = self.prepared.planner.transformer.blocks.on_disk(plan.transformer.blocks) > 0
        lead = _LEAD_FROM_DISK if reads_from_disk else _LEAD
        denoiser = Denoiser(transformer, self.models.loader.checkpoint.path, conditions, lead)
        yield from self.stages.run(DENOISING, denoiser.denoise(job, texts[job.tokens.digest], save))

    def _write(self, job: Job, plan: Plan) -> Events[None]:
        assert job.state is not None
        vaes = self.models.video_vae, self.models.audio_vae
        decoder = Decoder(self.stages, self.cache, *vaes, plan.decoding, self.engine.ranks, self.call.clip_format)

        def tidy_up() -> None:
            self.saver.wait()
            if self.engine.ranks.is_main and not self.call.output.keep_latents:
                latents_path(job.path).unlink(missing_ok=True)
            self.unwritten.remove(job)
            self.claims.release(job.path)

        latents = job.state.latents
        yield from decoder.write(job.path, latents, job.settings, force=job.replaces_clip, on_written=tidy_up)
        yield Finished(Clip(job.path, job.request, latents, self.stages.seconds, plan))
