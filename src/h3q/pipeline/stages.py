"""Carrying out a plan: every clip of a command goes through one stage before the next stage loads."""

from dataclasses import dataclass
from typing import Any

import torch

from h3q.console import ConsoleReporter
from h3q.models import text_encoder
from h3q.pipeline import sampler
from h3q.pipeline.decode import Decoder
from h3q.pipeline.jobs import Job
from h3q.pipeline.latents import latents_path
from h3q.pipeline.model_cache import Models
from h3q.pipeline.planner import Plan
from h3q.pipeline.sampler import State
from h3q.pipeline.turns import turn
from h3q.runtime.distributed import ParallelGroup
from h3q.runtime.offload import LayerOffloader

_REMEMBERED_PROMPTS = 16


@dataclass(frozen=True)
class Stages:
    models: Models
    plan: Plan
    device: torch.device
    report: ConsoleReporter
    kept: bool  # whether parts stay loaded after their stage
    ranks: ParallelGroup

    def begin(self) -> None:
        """Free what was loaded under a plan that placed it elsewhere."""
        old, new = self.models.plan, self.plan
        if old and (old.text, old.residence, old.decoding.blocks) != (new.text, new.residence, new.decoding.blocks):
            self.models.drop()
        self.models.plan = new if self.kept else None

    def encode(self, jobs: list[Job], state: State, shared: dict[str, Any]) -> dict[str, State]:
        """The conditioning for each prompt."""
        models, device = self.models, self.device
        sees = () if models.task == "t2va" else (shared, state["width"], state["height"], state["num_frames"])
        keys = {job.request.prompt: repr((job.request.prompt, sees)) for job in jobs}
        encoded = {key: models.encoded[key] for key in keys.values() if key in models.encoded}
        with turn(self.report, "text encoder", device):
            for prompt, key in keys.items():
                if key not in encoded:
                    if models.text_layers is None:
                        models.text_layers = LayerOffloader(
                            text_encoder.layer_specs(models.encoder), device, self.plan.text
                        )
                    with text_encoder.running(models.encoder, models.text_layers) as encoder:
                        encoded[key] = sampler.encode_prompt(encoder, models.tokenizer, prompt, state, device)
            if not self.kept:
                models.drop_text()
        models.encoded = dict([*(models.encoded | encoded).items()][-_REMEMBERED_PROMPTS:])
        if sees:
            with turn(self.report, "conditioning", device):
                state = state | sampler.encode_media(models.video_vae, models.audio_vae, state, device)
        return {prompt: state | encoded[key] for prompt, key in keys.items()}

    def denoise(self, jobs: list[Job], states: dict[str, State]) -> None:
        models, plan, report, checkpoint = self.models, self.plan, self.report, self.models.loader.checkpoint
        if models.transformer is None:
            blocks = checkpoint.architecture.num_layers
            with turn(report, "loading", self.device), report.bar("loading", blocks) as done:
                models.transformer = models.loader.transformer(self.device, plan.execution, plan.residence, None, done)
        models.transformer.execution, models.transformer.ranks = plan.execution, self.ranks
        steps = sum(job.request.steps - (job.latents.steps_done if job.latents else 0) for job in jobs)
        with turn(report, "denoising", self.device), report.bar("denoising", steps) as advance:
            denoiser = sampler.Denoiser(models.transformer, checkpoint.path, models.video_vae, models.audio_vae)
            skipped = 0
            for job in jobs:
                for latents in denoiser.steps(models.task, job.request, states[job.request.prompt], job.latents):
                    if latents:
                        job.advance(latents, save=self.ranks.is_main)
                    skipped += models.transformer.cache.skipped
                    advance(1)
            if plan.execution.cache:
                report.say(f"the cache skipped {skipped} of {steps} steps")
            del denoiser
            models.transformer = models.transformer if self.kept else None

    def decode(self, jobs: list[Job], *, force: bool, keep_latents: bool) -> None:
        models, decoding = self.models, self.plan.decoding
        with turn(self.report, "decoding", self.device):
            models.decoder = models.decoder or Decoder(
                models.video_vae, models.audio_vae, self.device, decoding, self.ranks
            )
            models.decoder.decoding = decoding
            for job in jobs:
                assert job.latents is not None and job.settings is not None
                models.decoder.write(job.path, job.latents, job.settings, force=force)
                if self.ranks.is_main and not keep_latents:
                    latents_path(job.path).unlink()
                self.report.say(f"wrote {job.path}, seed {job.request.seed}")
            models.decoder = models.decoder if self.kept else None
