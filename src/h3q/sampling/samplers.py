"""Samplers: each turns the model's estimate of the clean latents into the next step's latents.

To add one, write a function like ``euler``, and name it in ``SAMPLERS`` and ``config.SAMPLER_NAMES``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from h3q.sampling.latents import Latents
from h3q.sampling.noise import fresh_noise
from h3q.sampling.schedules import Step


@dataclass(frozen=True)
class SamplerState:
    """All that the remaining steps depend on, so a run can be saved and resumed with the same bits."""

    latents: Latents
    steps_done: int
    rng_state: Tensor | None = None  # of the CPU generator that has drawn all the noise so far
    last_denoised: Latents | None = None  # the previous step's estimate, for a multistep sampler

    def to(self, device: torch.device | str) -> "SamplerState":
        """Return the state with its latents on a device."""
        last_denoised = self.last_denoised.to(device) if self.last_denoised else None
        return replace(self, latents=self.latents.to(device), last_denoised=last_denoised)


Sampler = Callable[[SamplerState, Latents, Step], SamplerState]


def denoised_from(latents: Latents, velocity: Latents, step: Step) -> Latents:
    """Return the clean estimate, given the model's output, which is clean minus noise.

    The sigmas are worked back from the rounded timesteps that the model saw, as in diffusers.
    """
    video_sigma, audio_sigma = (float(np.float32(1) - np.float32(timestep)) for timestep in step.timesteps)
    return Latents(latents.video + video_sigma * velocity.video, latents.audio + audio_sigma * velocity.audio)


def euler(state: SamplerState, denoised: Latents, step: Step) -> SamplerState:
    """Move each stream towards its estimate, in step with its own sigma."""

    def blend(noisy: Tensor, clean: Tensor, sigma: float, next_sigma: float) -> Tensor:
        ratio = np.float32(next_sigma) / np.float32(sigma)
        return float(ratio) * noisy + float(np.float32(1) - ratio) * clean

    video = blend(state.latents.video, denoised.video, step.sigmas.video, step.next_sigmas.video)
    audio = blend(state.latents.audio, denoised.audio, step.sigmas.audio, step.next_sigmas.audio)
    return replace(state, latents=Latents(video, audio), steps_done=step.number)


def res_multistep(state: SamplerState, denoised: Latents, step: Step) -> SamplerState:
    """Take an Euler step, and correct it by how the estimate has changed since the last one.

    As in ComfyUI, the correction follows the video's sigmas for both streams. There the audio is carried on the video's
    schedule, as ``sigma / audio sigma`` times itself, with an estimate of ``video shift / audio shift`` times its own.
    """
    stepped = replace(euler(state, denoised, step), last_denoised=denoised)
    if state.last_denoised is None or step.previous_sigmas is None or step.next_sigmas.video == 0:
        return stepped
    ratio = step.next_sigmas.video / step.sigmas.video
    video_weight = (ratio - 1 - math.log(ratio)) / math.log(step.previous_sigmas.video / step.sigmas.video)
    shifts = step.position.shifts
    audio_weight = video_weight * (shifts.video / shifts.audio) * (step.next_sigmas.audio / step.next_sigmas.video)
    video = stepped.latents.video + video_weight * (denoised.video - state.last_denoised.video)
    audio = stepped.latents.audio + audio_weight * (denoised.audio - state.last_denoised.audio)
    return replace(stepped, latents=Latents(video, audio))


def lcm(state: SamplerState, denoised: Latents, step: Step) -> SamplerState:
    """Jump to the estimate, and add fresh noise at each stream's next sigma."""
    if step.next_sigmas.video == 0:
        return replace(state, latents=denoised, steps_done=step.number)
    assert state.rng_state is not None
    generator = torch.Generator().set_state(state.rng_state)
    noise = fresh_noise(denoised.shape, generator).to(denoised.video.device)
    video_sigma, audio_sigma = step.next_sigmas
    video = (1 - video_sigma) * denoised.video + video_sigma * noise.video
    audio = (1 - audio_sigma) * denoised.audio + audio_sigma * noise.audio
    return SamplerState(Latents(video, audio), step.number, generator.get_state())


SAMPLERS: dict[str, Sampler] = {"euler": euler, "res_multistep": res_multistep, "lcm": lcm}
