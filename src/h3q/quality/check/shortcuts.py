"""Measuring each shortcut against the exact way, in one step of the user's model."""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from h3q.arithmetic import relative_error
from h3q.checkpoint.layouts.text_encoder import LAYERS
from h3q.console import ConsoleReporter
from h3q.errors import H3QError, printable
from h3q.loading.dit_loader import DitLoader
from h3q.models import text_encoder
from h3q.models.dit.block import BlockWeights
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.placement import TransformerPlacement
from h3q.models.text_input import build_text_input
from h3q.pipeline.engine import Engine
from h3q.pipeline.stage import StageRunner
from h3q.quality.check.report import ShortcutCheck, StepCheck
from h3q.quality.check.step import StepRunner, Timed, Variant
from h3q.quality.check.subject import Subject
from h3q.runtime.memory import NO_MEMORY, MemorySize, limit_for
from h3q.runtime.offload import LayerOffloader, Placement
from h3q.sampling.latents import Latents
from h3q.sampling.packing import TEXT_TAG, TextEmbedding
from h3q.sampling.schedules import Step

log = logging.getLogger(__name__)

_STAND_IN_TOKENS = 32
_EARLIEST_STEP = 2  # from 0: the first steps see almost pure noise
_EARLIEST_PROGRESS = 0.2  # Sol-Attn is dense before that


class _MemoryPlan(NamedTuple):
    """Where a transformer's blocks wait, and the chunk budget that then fits."""

    placement: TransformerPlacement
    attn_chunk_budget: float
    description: str

    def fit(self, execution: ExecutionConfig) -> ExecutionConfig:
        return replace(execution, attn_chunk_budget=self.attn_chunk_budget)


def measure_shortcuts(engine: Engine, subject: Subject, reporter: ConsoleReporter) -> StepCheck:
    """Load the model, and return every shortcut's error and time."""
    if subject.loader.checkpoint.qkv_note:
        log.warning("%s", printable(subject.loader.checkpoint.qkv_note))
    with torch.cuda.device(engine.device if engine.device.type == "cuda" else -1):
        return _Measurement(engine, subject, reporter).run()


class _Measurement:
    """One check's plans and prompt. Making it refuses a size that doesn't fit, before any weights are read."""

    def __init__(self, engine: Engine, subject: Subject, reporter: ConsoleReporter) -> None:
        self.engine = engine
        self.subject = subject
        self.reporter = reporter
        self.step = _step_to_measure(subject.request.schedule())
        text_tokens = len(subject.prompt.tokens.ids) if subject.prompt else _STAND_IN_TOKENS
        self.tokens = text_tokens + subject.request.tokens

        # Comparing blocks holds no more copies of the residual stream than the step cache, which a plan can count.
        executions = [subject.default, *(execution for pair in subject.attentions for execution in pair)]
        executions = [replace(execution, cache=1.0) for execution in executions]
        room = engine.machine().left_beside()
        self.stored_plan = None
        beside = NO_MEMORY
        if subject.stored_loader:
            self.stored_plan = self._plan(subject.stored_loader, [subject.default], room)
            stored = subject.stored_loader.memory_estimator(engine.device).blocks  # these pass by, to be compared
            beside = stored.held(Placement()) + MemorySize(stored.in_flight(Placement()), 0)
        self.plan = self._plan(subject.loader, executions, room - beside)
        self.text = self._encode_prompt()

    def run(self) -> StepCheck:
        """Measure everything. The model as it is stored is loaded only once the other has gone."""
        subject = self.subject
        runner = self._load(subject.loader, self.plan)
        default = self.plan.fit(subject.default)
        latents = runner.sample(f"reaching step {self.step.number}", default, self.step.number - 1)[0].output
        baseline = runner.timed_step("the default", default, latents, self.step)

        shortcuts = self._attention_shortcuts(runner, latents, baseline)
        if subject.cache:
            shortcuts.append(self._step_cache(runner))
        if subject.stored_loader and self.stored_plan:
            name = f"--quantize {subject.quantize}"
            stored = Variant(default, self._streamed_blocks(subject.stored_loader))
            block_errors = runner.block_errors(name, Variant(default, runner.model.blocks), stored, latents, self.step)
            del runner, stored
            runner = self._load(subject.stored_loader, self.stored_plan)
            reference = runner.timed_step("--quantize none", self.stored_plan.fit(default), latents, self.step)
            note = f"With --quantize none the blocks are {self.stored_plan.description}."
            shortcuts.insert(0, self._compare(name, "--quantize none", baseline, reference, block_errors, note))
        return self._result(shortcuts, baseline.seconds)

    def _attention_shortcuts(self, runner: StepRunner, latents: Latents, baseline: Timed) -> list[ShortcutCheck]:
        timed = {self.subject.default: baseline}
        blocks = runner.model.blocks
        results = []
        for shortcut, reference in self.subject.attentions:
            name = _flag(shortcut)
            variants = Variant(self.plan.fit(shortcut), blocks), Variant(self.plan.fit(reference), blocks)
            block_errors = runner.block_errors(name, *variants, latents, self.step)
            for execution in (shortcut, reference):
                if execution not in timed:
                    timed[execution] = runner.timed_step(_flag(execution), self.plan.fit(execution), latents, self.step)
            note = None
            if shortcut.router and not shortcut.is_sparse(len(block_errors) - 1, self.step.position.progress):
                note = "Sol-Attn leaves the first two blocks and the first steps dense, so it skipped nothing here."
            results.append(self._compare(name, _flag(reference), timed[shortcut], timed[reference], block_errors, note))
        return results

    def _step_cache(self, runner: StepRunner) -> ShortcutCheck:
        """Run the whole schedule without the cache and with it, since it does nothing within one step."""
        name = f"--cache {self.subject.cache:g}"
        steps = self.subject.request.steps
        default = self.plan.fit(self.subject.default)
        reference, _ = runner.sample("every step", default, steps)
        cached, skipped = runner.sample(name, replace(default, cache=self.subject.cache), steps)
        note = (
            f"The cache's figures are for the whole run and its final latents. It skipped {skipped} of {steps} steps."
        )
        return self._compare(name, "no cache", cached, reference, [], note)

    def _compare(
        self, name: str, against: str, result: Timed, reference: Timed, block_errors: list[float], note: str | None
    ) -> ShortcutCheck:
        video_error = relative_error(result.output.video.double(), reference.output.video.double())
        audio_error = relative_error(result.output.audio.double(), reference.output.audio.double())
        if not all(map(math.isfinite, (video_error, audio_error, *block_errors))):
            raise H3QError(
                f"{name} or {against} gave NaN or infinity, so {self.subject.loader.checkpoint.path} or a LoRA may be "
                "damaged. `h3q validate` can check the former."
            )
        return ShortcutCheck(
            name, against, video_error, audio_error, block_errors, result.seconds, reference.seconds, note
        )

    def _plan(self, loader: DitLoader, executions: list[ExecutionConfig], room: MemorySize) -> _MemoryPlan:
        """Return one plan that all the executions fit, so that they are timed alike."""
        estimator = replace(
            loader.memory_estimator(self.engine.device), schedule_timesteps=2 * self.subject.request.steps
        )
        hungriest = max(executions, key=lambda execution: estimator.activations(self.tokens, execution))
        machine = self.engine.machine()
        placement = estimator.place(room, self.tokens, hungriest, offload=machine.offload)
        least = max(estimator.smallest_peak(placement, self.tokens, execution) for execution in executions)
        if least > room.vram:
            needed = limit_for(machine.available.vram + least - room.vram)
            raise H3QError(f"the check needs {needed} on {machine.device}. Allow that, or give a smaller -W and -H.")
        estimator.require_storable(placement)
        fitted = [estimator.fit(placement, room.vram, execution, self.tokens) for execution in executions]
        budget = min((each.attn_chunk_budget for each in fitted if each.attn_chunk_budget), default=0.0)
        return _MemoryPlan(placement, budget, estimator.blocks.describe(placement.blocks))

    def _encode_prompt(self) -> TextEmbedding:
        """Return the prompt's states, or seeded noise in their place if there is no text encoder."""
        prompt = self.subject.prompt
        if prompt is None:
            width = self.subject.loader.checkpoint.architecture.text_dim
            states = torch.randn(1, _STAND_IN_TOKENS, width, generator=torch.Generator().manual_seed(0))
            return TextEmbedding(states, torch.full((_STAND_IN_TOKENS,), TEXT_TAG))
        with self.reporter.bar("text encoder", LAYERS) as advance:
            layers = self.engine.cache.text_layers(prompt.encoder, Placement(), lambda: None)
            text = build_text_input(prompt.tokens, [], prompt.tokenizer)
            try:
                return text_encoder.encode_text(prompt.encoder, layers, text, lambda: advance(1))
            finally:
                self.engine.cache.drop_text_encoder()

    def _load(self, loader: DitLoader, plan: _MemoryPlan) -> StepRunner:
        StageRunner(self.engine.device).release_memory()
        execution = plan.fit(self.subject.default)
        with self.reporter.bar(f"loading {loader.describe()}", loader.checkpoint.architecture.num_layers) as advance:
            model = loader.transformer(self.engine.device, execution, plan.placement, advance=advance)
        return StepRunner(model, loader.checkpoint.path, self.subject.request, self.text, self.reporter)

    def _streamed_blocks(self, loader: DitLoader) -> LayerOffloader[BlockWeights]:
        """Return a model's blocks, each read from disk for its turn."""
        count = loader.checkpoint.architecture.num_layers
        specs = [loader.block(f"blocks.{i}", self.engine.device) for i in range(count)]
        return LayerOffloader(specs, self.engine.device, Placement())

    def _result(self, shortcuts: list[ShortcutCheck], seconds: float) -> StepCheck:
        loader = self.subject.loader
        request = self.subject.request
        return StepCheck(
            model=loader.checkpoint.path.name,
            loras=[lora.files[0].name for lora in loader.loras],
            text_encoder=self.subject.prompt.encoder.path.name if self.subject.prompt else None,
            arithmetic=f"{loader.describe()}, {self.subject.default.describe()}",
            blocks=self.plan.description,
            width=request.width,
            height=request.height,
            frames=request.frames,
            tokens=self.tokens,
            step=self.step.number,
            steps=request.steps,
            sigma=self.step.sigmas.video,
            seconds=seconds,
            shortcuts=shortcuts,
        )


def _step_to_measure(schedule: list[Step]) -> Step:
    """Return the first step that is past the start of a schedule, or else its last."""
    later = (step for step in schedule[_EARLIEST_STEP:] if step.position.progress >= _EARLIEST_PROGRESS)
    return next(later, schedule[-1])


def _flag(execution: ExecutionConfig) -> str:
    """Return the options that ask ``generate`` for an execution's attention."""
    flag = f"--attention {execution.attention}"
    if execution.router == "sol" and execution.sol_tau != ExecutionConfig().sol_tau:
        flag += f" --sol-tau {execution.sol_tau:g}"
    return flag
