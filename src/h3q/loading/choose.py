"""Choosing, from a ComfyUI folder, the best set of files that open and fit one another."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import torch

from h3q import spec
from h3q.arithmetic import ceil_div
from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.inventory import validated_layers
from h3q.checkpoint.kinds import (
    AUDIO,
    IMAGE_TRANSFORMER,
    IMAGE_VAE,
    LATENT_UPSCALER,
    TEXT,
    TINY_VAE,
    TRANSFORMER,
    VIDEO,
)
from h3q.checkpoint.layer import Layer
from h3q.checkpoint.published import variant_for
from h3q.checkpoint.source import open_checkpoint
from h3q.config import ModelConfig
from h3q.errors import H3QError, listing
from h3q.file_status import FileStatus, status_if_any
from h3q.loading.candidates import Candidate, find_candidates
from h3q.loading.comfy_folder import ComfyFolder
from h3q.loading.text_encoder import open_text_encoder
from h3q.loading.upscaler import open_upscaler
from h3q.loading.vae import open_audio_vae, open_image_vae, open_video_vae
from h3q.models import tiny_vae
from h3q.models.component import Component

OPTIONS = {
    TRANSFORMER: "--diffusion-model",
    IMAGE_TRANSFORMER: "--diffusion-model",
    TEXT: "--llm",
    VIDEO: "--vae",
    IMAGE_VAE: "--vae",
    AUDIO: "--audio-vae",
    LATENT_UPSCALER: "--upscaler",
}
_SAMPLE_BYTES = 2**25  # of each file

Widths = dict[str, int]  # by kind: the channels that pass between that component and the transformer


def transformer_widths(architecture: Architecture) -> Widths:
    """Return the channels that a transformer takes from each other component."""
    if architecture.is_image:
        return {TEXT: architecture.text_dim, IMAGE_VAE: architecture.latents_dim}
    return {TEXT: architecture.text_dim, VIDEO: architecture.latents_dim, AUDIO: architecture.audio_latents_dim}


def transformer_kind(task: str) -> str:
    """Return the kind of transformer that a task needs."""
    return IMAGE_TRANSFORMER if task in spec.IMAGE_TASKS else TRANSFORMER


def component_width(component: Component, kind: str) -> int:
    """Return the channels that a text encoder, a VAE or the upscaler gives the transformer."""
    if kind == LATENT_UPSCALER:
        return int(component.model.latent_channels)
    if kind == TINY_VAE:
        return tiny_vae.LATENT_CHANNELS
    config = component.config
    return int(config.text_config.hidden_size if kind == TEXT else config.latent_channels)


@dataclass
class Choice:
    """What a search found. A kind with no usable file is left out."""

    paths: dict[str, Path] = field(default_factory=dict)
    other_variant: Path | None = None  # the best transformer for the other task, if there is none for this one
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why better-ranked files were passed over


@dataclass(frozen=True)
class _Trial:
    """The result of opening a component and checking it."""

    path: Path
    widths: Widths = field(default_factory=dict)
    problem: str | None = None


@dataclass
class Search:
    """A search of one ComfyUI folder for one request."""

    comfy: ComfyFolder
    config: ModelConfig
    task: str
    settings: Mapping[str, Path | None]  # folders whose config.json replaces the released model's
    named: Mapping[str, Path]  # components that are settled already, which the chosen ones must fit
    _candidates: dict[str, list[Candidate]] = field(default_factory=dict)

    def choose(self, kinds: Collection[str]) -> Choice:
        """Choose a file for each of these kinds."""
        choice = Choice()
        wanted = [kind for kind in OPTIONS if kind in kinds]
        transformer = transformer_kind(self.task)
        self._candidates = {kind: find_candidates(self.comfy.weight_files(kind), kind) for kind in wanted}
        widths: Widths = {}
        if transformer in wanted:
            widths = self._choose_transformer(choice, transformer)
        elif transformer in self.named and any(self._candidates.values()):
            widths = self._try(transformer, self.named[transformer]).widths
        for kind in wanted:
            if kind != transformer:
                self._choose_component(choice, kind, widths)
        return choice

    def _choose_transformer(self, choice: Choice, kind: str) -> Widths:
        """Prefer one for the task to one whose task is unknown, and one that fits the other components."""
        variant = variant_for(self.task)
        candidates = self._candidates[kind]
        right = [candidate for candidate in candidates if candidate.variant == variant]
        unknown = [candidate for candidate in candidates if candidate.variant is None]
        first = None
        misfits: list[str] = []
        for trial in self._working(kind, right + unknown, choice.problems):
            first = first or trial
            misfit = self._misfit(trial.widths)
            if misfit is None:
                choice.problems += misfits
                self._take(choice, kind, trial)
                return trial.widths
            misfits.append(f"{trial.path} doesn't fit the {misfit}.")
        if first:
            self._take(choice, kind, first)
            return first.widths
        wrong = [candidate for candidate in candidates if candidate.variant not in (variant, None)]
        choice.other_variant = next((trial.path for trial in self._working(kind, wrong, [])), None)
        return {}

    def _misfit(self, widths: Widths) -> str | None:
        """Return a kind of which there are working files, but none with the width that a transformer takes."""
        for kind, width in widths.items():
            if kind in self.named:
                trials: Iterator[_Trial] = iter([self._try(kind, self.named[kind])])
            else:
                trials = self._working(kind, self._candidates.get(kind, []), [])
            fits = (trial.widths.get(kind, width) == width for trial in trials)
            first_fits = next(fits, True)  # with no working file, there is nothing to fit
            if not first_fits and not any(fits):
                return kind
        return None

    def _choose_component(self, choice: Choice, kind: str, widths: Widths) -> None:
        for trial in self._working(kind, self._candidates[kind], choice.problems):
            has = trial.widths[kind]
            needed = widths.get(kind, has)
            if has == needed:
                self._take(choice, kind, trial)
                return
            choice.problems.append(f"{trial.path} has {has} channels, but the transformer takes {needed}.")

    def _take(self, choice: Choice, kind: str, trial: _Trial) -> None:
        """Record a choice, and name the files that only their place in the folder put behind it."""
        choice.paths[kind] = trial.path
        choice.notes.append(f"{kind}: {trial.path}")
        candidates = self._candidates[kind]
        place = [candidate.path for candidate in candidates].index(trial.path)
        chosen = candidates[place]
        ties = [
            str(other.path)
            for other in candidates[place + 1 :]
            if (other.rank, other.variant) == (chosen.rank, chosen.variant)
        ]
        if ties:
            choice.notes.append(f"that {kind} ties with {listing(ties)}; {OPTIONS[kind]} names another")

    def _working(self, kind: str, candidates: list[Candidate], problems: list[str]) -> Iterator[_Trial]:
        """Yield the candidates that open, in order, and add to ``problems`` why any on the way didn't."""
        for candidate in candidates:
            if candidate.problem:
                problems.append(candidate.problem)
                continue
            trial = self._try(kind, candidate.path)
            if trial.problem:
                problems.append(trial.problem)
            else:
                yield trial

    def _try(self, kind: str, path: Path) -> _Trial:
        settings = path if path.is_dir() else self.settings.get(kind)
        needs_vision = kind == TEXT and spec.needs_vision(self.task)
        inputs = [path]
        if settings:
            inputs.append(settings / "config.json")
        if needs_vision:
            inputs.append(self.config.llm_vision or path.parent)  # an mmproj file may be put beside the encoder
        statuses = tuple(map(status_if_any, inputs))
        look_for_holes = len(self._candidates.get(kind, [])) > 1  # otherwise loading finds them soon enough
        return _open_once(kind, path, settings, needs_vision, look_for_holes, self.config, statuses)


@lru_cache(maxsize=256)
def _open_once(
    kind: str,
    path: Path,
    settings: Path | None,
    needs_vision: bool,
    look_for_holes: bool,
    config: ModelConfig,
    statuses: tuple[FileStatus | None, ...],
) -> _Trial:
    """Open a component as a run would, and keep only the verdict. ``statuses`` only keys the cache."""
    try:
        if kind in (TRANSFORMER, IMAGE_TRANSFORMER):
            checkpoint = open_checkpoint(
                path, config.qkv_order, allow_zeros=config.allow_zeros, probe=False, accept=(kind,)
            )
            layers = validated_layers(checkpoint)
            widths = transformer_widths(checkpoint.architecture)
        else:
            component = _open_component(kind, path, settings, config.llm_vision, needs_vision)
            layers = component.validated(config.allow_zeros).inventory.layers
            widths = {kind: component_width(component, kind)}
        if look_for_holes and not config.allow_zeros:
            _read_samples(layers)
    except H3QError as error:
        return _Trial(path, problem=str(error))
    return _Trial(path, widths)


def _open_component(kind: str, path: Path, settings: Path | None, mmproj: Path | None, needs_vision: bool) -> Component:
    if kind == TEXT:
        return open_text_encoder(path, settings, torch.bfloat16, vision=needs_vision, mmproj=mmproj)
    if kind == VIDEO:
        return open_video_vae(path, settings, torch.device("cpu"))
    if kind == IMAGE_VAE:
        return open_image_vae(path, settings, torch.device("cpu"))
    if kind == LATENT_UPSCALER:
        return open_upscaler(path, torch.device("cpu"))
    return open_audio_vae(path, settings)


def _read_samples(layers: Mapping[str, Layer]) -> None:
    """Read the last rows of every weight, which raises an error if they fall in an unfinished download's hole."""
    for layer in layers.values():
        weight = layer.tensors["weight"]
        rows = weight.shape[0]
        sampled_rows = min(rows, ceil_div(rows * _SAMPLE_BYTES, len(layers) * weight.nbytes))
        weight.rows(rows - sampled_rows, rows).read()
