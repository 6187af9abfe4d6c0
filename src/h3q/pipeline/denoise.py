"""The denoising stage: from a seed's noise, or a saved step, to a clip's finished latents."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from h3q.errors import H3QError
from h3q.generators import from_callback, map_items
from h3q.models.component import Component
from h3q.models.dit.adaln import FEW_TIMESTEPS
from h3q.models.dit.controlnet import Control
from h3q.models.dit.step_cache import StepCache
from h3q.models.dit.transformer import Transformer
from h3q.models.image_vae import sample_latents
from h3q.pipeline.events import Event, Progress, StepDone
from h3q.pipeline.jobs import Job
from h3q.pipeline.plan import DENOISING
from h3q.pipeline.stage import Events
from h3q.sampling.known import Inpainting, KnownStreams
from h3q.sampling.latents import Latents, audio_to_rows, rows_to_latents, video_to_rows
from h3q.sampling.noise import noised_condition, starting_noise
from h3q.sampling.packing import EncodedCondition, RowTimesteps, TextEmbedding, pack, row_timesteps
from h3q.sampling.preview import preview_frames
from h3q.sampling.samplers import SAMPLERS, SamplerState, denoised_from
from h3q.sampling.schedules import Step
from h3q.sampling.windows import window_seed


class _Pacer:
    """Keeps the host only a few blocks ahead of a GPU, so that progress is true and a stop is prompt."""

    def __init__(self, device: torch.device, lead: int) -> None:
        self._device = device
        self._lead = lead
        self._launched: deque[torch.cuda.Event] = deque()

    def block_launched(self) -> None:
        if self._device.type == "cuda":
            self._launched.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._launched) > self._lead:
                self._launched.popleft().synchronize()


@dataclass(frozen=True)
class Denoiser:
    """Samples one window of a clip, which is usually all of it."""

    transformer: Transformer
    checkpoint_path: Path  # named if a step fails
    conditions: Sequence[EncodedCondition]
    lead: int  # how many blocks the host may run ahead of the GPU
    known: KnownStreams = field(default_factory=KnownStreams)
    control: Control | None = None
    image_vae: Component | None = None  # for an image, whose conditions are then posteriors
    preview: Callable[[Tensor], Tensor | None] = preview_frames

    def denoise(self, job: Job, text: TextEmbedding, on_state: Callable[[SamplerState], None]) -> Events[None]:
        """Run the rest of a job's next window. ``on_state`` is given each state that the run could resume from."""
        request = job.request
        clip = ClipDenoiser(self, job, text)
        state = (job.state or clip.start).to(self.transformer.device)
        steps = request.schedule()[state.steps_done :]
        yield clip.progress(state.steps_done)
        yield from clip.prepare(steps)

        for step in steps:
            before = state
            denoised = yield from clip.estimate(state.latents, step)
            state = SAMPLERS[request.sampler](state, denoised, step)
            preview = self.preview(denoised.video)
            del denoised
            self._check_finite(state.latents, step.number, request.steps)

            # The step cache isn't saved, so a run with one goes on from before its last full step, and repeats that.
            skipped = clip.cache is not None and clip.cache.skipped
            if clip.cache is None or step.number == request.steps:
                on_state(state.to("cpu"))
            elif not skipped and before.steps_done:
                on_state(before.to("cpu"))
            done = clip.progress(step.number)
            yield done
            if done.done > job.steps_reported:
                job.steps_reported = int(done.done)
                yield StepDone(job.steps_reported, int(done.total), job.path, skipped, preview)

    def _check_finite(self, latents: Latents, step: int, steps: int) -> None:
        """Stop at NaN or infinity, which the next step would spread. After the last, a good stream is saved."""
        bad = latents.non_finite_streams()
        if bad and (step < steps or len(bad) == 2):
            raise H3QError(
                f"step {step} of {steps} gave NaN or infinity in the {bad[0]}, "
                f"so {self.checkpoint_path} or a LoRA may be damaged. `h3q validate` can check the former."
            )


class ClipDenoiser:
    """The transformer as a function of one window's latents, with its prompt and conditions filled in."""

    def __init__(self, denoiser: Denoiser, job: Job, text: TextEmbedding) -> None:
        request = job.request
        self._transformer = transformer = denoiser.transformer
        first_pass_steps = job.first_pass.request.total_steps if job.first_pass else 0
        self._earlier_steps = first_pass_steps + job.windows_done * request.steps
        self._total_steps = first_pass_steps + request.total_steps + job.later_steps
        self._text = text.states
        self._pacer = _Pacer(transformer.device, denoiser.lead)
        channels = transformer.architecture.latents_dim, transformer.architecture.audio_latents_dim
        self._shape = job.window.latent_shape(request.width, request.height, *channels)
        self._sequence = pack(text.tags, denoiser.conditions, self._shape)
        self.cache = StepCache() if transformer.execution.cache else None
        control = denoiser.control
        self._control = control._replace(hint=control.hint.to(transformer.device)) if control else None

        seed = window_seed(request.seed, request.timeline.earlier_frames + job.window.start)
        generator = torch.Generator().manual_seed(seed)
        self._video_conditions: list[Tensor] = []
        self._audio_conditions: list[Tensor] = []
        conditions = denoiser.conditions
        noise = None
        if denoiser.image_vae:  # H3-Image draws its references' latents, then the image's noise, and then theirs
            conditions = [_drawn_from(denoiser.image_vae, each, generator) for each in conditions]
            noise = starting_noise(self._shape, generator)
        for role, video, audio, _ in conditions:
            if video is not None:
                if role == "guide":  # as in ComfyUI, each draws from the seed anew, so the clip's noise stays the same
                    rows = noised_condition(video_to_rows(video), torch.Generator().manual_seed(seed))
                else:
                    rows = video_to_rows(noised_condition(video, generator))
                self._video_conditions.append(rows.to(transformer.device))
            if audio is not None:
                self._audio_conditions.append(audio_to_rows(audio).to(transformer.device))
        noise = noise or starting_noise(self._shape, generator)
        self._inpainting = Inpainting(denoiser.known, noise, transformer.device)
        latents = self._inpainting.start(request.schedule()[0].sigmas, request.noise_scale)
        self.start = SamplerState(latents, 0, generator.get_state())

    def progress(self, steps: float) -> Progress:
        """Return the event for so many steps of this window."""
        return Progress(DENOISING, self._earlier_steps + steps, self._total_steps)

    def _timesteps(self, step: Step) -> RowTimesteps:
        return row_timesteps(self._sequence, step, self._inpainting.video_rows, self._inpainting.audio_rows)

    def prepare(self, steps: Sequence[Step]) -> Events[None]:
        """Work out AdaLN for all the steps in one pass, if its weights have to be read for that."""
        if not self._transformer.adaln.is_stored:
            return
        by_step = [self._timesteps(step).values for step in steps]
        timesteps = torch.cat([values if len(values) <= FEW_TIMESTEPS else values[:0] for values in by_step])
        self._transformer.adaln.forget_all_but(set(timesteps.tolist()))
        unchanged = self.progress(steps[0].number - 1)

        def work(report: Callable[[Event], None]) -> None:
            self._transformer.prepare(timesteps, lambda: report(unchanged))

        yield from from_callback(work)

    def estimate(self, latents: Latents, step: Step) -> Events[Latents]:
        """Yield progress after each block, and return the estimate of the clean latents."""
        shown = self._inpainting.model_input(latents)
        velocity = yield from self.predict(shown, step)
        return self._inpainting.restore(denoised_from(shown, self._inpainting.scale_velocity(velocity), step))

    def predict(self, latents: Latents, step: Step) -> Events[Latents]:
        """Yield progress after each block, and return clean minus noise."""
        blocks = self._transformer.architecture.num_layers

        def progress(blocks_done: int) -> Event:
            self._pacer.block_launched()
            return self.progress(step.number - 1 + blocks_done / (blocks + 1))

        video = torch.cat([*self._video_conditions, video_to_rows(latents.video)])[None]
        audio = torch.cat([*self._audio_conditions, audio_to_rows(latents.audio)])[None]
        timesteps = self._timesteps(step)
        work = self._transformer.predict(
            video, audio, self._text, self._sequence, timesteps, step.position, self.cache, self._control
        )
        video, audio = yield from map_items(progress, work)
        audio_rows, video_rows = (len(segment.rows) for segment in self._sequence.segments[-2:])
        return rows_to_latents(video[0, -video_rows:], audio[0, -audio_rows:], self._shape)


def _drawn_from(vae: Component, posterior: EncodedCondition, generator: torch.Generator) -> EncodedCondition:
    assert posterior.video is not None
    return posterior._replace(video=sample_latents(vae, posterior.video, generator))
