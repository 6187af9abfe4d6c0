"""The denoising stage: from a seed's noise, or a saved step, to a clip's finished latents."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from h3q.errors import H3QError
from h3q.generators import from_callback, map_items
from h3q.models.dit.step_cache import StepCache
from h3q.models.dit.transformer import Transformer
from h3q.pipeline.events import Event, Progress, StepDone
from h3q.pipeline.jobs import Job
from h3q.pipeline.plan import DENOISING
from h3q.pipeline.stage import Events
from h3q.sampling.latents import Latents, LatentShape, audio_to_rows, rows_to_latents, video_to_rows
from h3q.sampling.noise import noised_condition, starting_noise
from h3q.sampling.packing import EncodedCondition, TextEmbedding, pack, row_timesteps
from h3q.sampling.preview import preview_frames
from h3q.sampling.samplers import SAMPLERS, SamplerState, denoised_from
from h3q.sampling.schedules import Step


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
    """Samples clips that share their conditions."""

    transformer: Transformer
    checkpoint_path: Path  # named if a step fails
    conditions: Sequence[EncodedCondition]
    lead: int  # how many blocks the host may run ahead of the GPU

    def denoise(self, job: Job, text: TextEmbedding, on_state: Callable[[SamplerState], None]) -> Events[None]:
        """Run a job's remaining steps. ``on_state`` is given each state that the run could be resumed from."""
        request = job.request
        clip = ClipDenoiser(self, job, text)
        state = (job.state or clip.start).to(self.transformer.device)
        steps = request.schedule()[state.steps_done :]
        yield Progress(DENOISING, state.steps_done, request.steps)
        yield from clip.prepare(steps)

        for step in steps:
            before = state
            velocity = yield from clip.predict(state.latents, step)
            denoised = denoised_from(state.latents, velocity, step)
            state = SAMPLERS[request.sampler](state, denoised, step)
            preview = preview_frames(denoised.video)
            del velocity, denoised
            self._check_finite(state.latents, step.number, request.steps)

            # The step cache isn't saved, so a run with one goes on from before its last full step, and repeats that.
            skipped = clip.cache is not None and clip.cache.skipped
            if clip.cache is None or step.number == request.steps:
                on_state(state.to("cpu"))
            elif not skipped and before.steps_done:
                on_state(before.to("cpu"))
            yield Progress(DENOISING, step.number, request.steps)
            if step.number > job.steps_reported:
                job.steps_reported = step.number
                yield StepDone(step.number, request.steps, job.path, skipped, preview)

    def _check_finite(self, latents: Latents, step: int, steps: int) -> None:
        """Stop at NaN or infinity, which the next step would spread. After the last, a good stream is saved."""
        bad = latents.non_finite_streams()
        if bad and (step < steps or len(bad) == 2):
            raise H3QError(
                f"step {step} of {steps} gave NaN or infinity in the {bad[0]}, "
                f"so {self.checkpoint_path} or a LoRA may be damaged. `h3q validate` can check the former."
            )


class ClipDenoiser:
    """The transformer as a function of one clip's latents, with its prompt and conditions filled in."""

    def __init__(self, denoiser: Denoiser, job: Job, text: TextEmbedding) -> None:
        request = job.request
        self._transformer = transformer = denoiser.transformer
        self._steps = request.steps
        self._text = text.states
        self._pacer = _Pacer(transformer.device, denoiser.lead)
        channels = transformer.architecture.latents_dim, transformer.architecture.audio_latents_dim
        self._shape = LatentShape.of_clip(request.width, request.height, request.frames, *channels)
        self._sequence = pack(text.tags, denoiser.conditions, self._shape)
        self.cache = StepCache() if transformer.execution.cache else None

        generator = torch.Generator().manual_seed(request.seed)
        self._video_conditions: list[Tensor] = []
        self._audio_conditions: list[Tensor] = []
        for role, video, audio, _ in denoiser.conditions:
            if video is not None:
                if role == "guide":  # as in ComfyUI, each draws from the seed anew, so the clip's noise stays the same
                    rows = noised_condition(video_to_rows(video), torch.Generator().manual_seed(request.seed))
                else:
                    rows = video_to_rows(noised_condition(video, generator))
                self._video_conditions.append(rows.to(transformer.device))
            if audio is not None:
                self._audio_conditions.append(audio_to_rows(audio).to(transformer.device))
        noise = starting_noise(self._shape, generator).map(lambda stream: stream * request.noise_scale)
        self.start = SamplerState(noise, 0, generator.get_state())

    def prepare(self, steps: Sequence[Step]) -> Events[None]:
        """Work out AdaLN for all the steps in one pass, if its weights have to be read for that."""
        if not self._transformer.adaln.is_stored:
            return
        timesteps = torch.cat([row_timesteps(self._sequence, step).values for step in steps])
        self._transformer.adaln.forget_all_but(set(timesteps.tolist()))
        unchanged = Progress(DENOISING, steps[0].number - 1, self._steps)

        def work(report: Callable[[Event], None]) -> None:
            self._transformer.prepare(timesteps, lambda: report(unchanged))

        yield from from_callback(work)

    def predict(self, latents: Latents, step: Step) -> Events[Latents]:
        """Yield progress after each block, and return clean minus noise."""
        blocks = self._transformer.architecture.num_layers

        def progress(blocks_done: int) -> Event:
            self._pacer.block_launched()
            return Progress(DENOISING, step.number - 1 + blocks_done / (blocks + 1), self._steps)

        video = torch.cat([*self._video_conditions, video_to_rows(latents.video)])[None]
        audio = torch.cat([*self._audio_conditions, audio_to_rows(latents.audio)])[None]
        timesteps = row_timesteps(self._sequence, step)
        work = self._transformer.predict(video, audio, self._text, self._sequence, timesteps, step.position, self.cache)
        video, audio = yield from map_items(progress, work)
        audio_rows, video_rows = (len(segment.rows) for segment in self._sequence.segments[-2:])
        return rows_to_latents(video[0, -video_rows:], audio[0, -audio_rows:], self._shape)
