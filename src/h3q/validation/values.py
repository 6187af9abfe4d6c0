"""Reading every tensor: for damage, against the source, and through the kernels."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from h3q.checkpoint.architecture import HEADS
from h3q.checkpoint.holes import FOR_LOADING, FOR_VALIDATING, Hole, HoleError, find_hole, is_gate
from h3q.checkpoint.inventory import Finding, Layer
from h3q.checkpoint.io.stored import Stored
from h3q.console import ConsoleReporter
from h3q.formats.layout import FLOATS
from h3q.validation import compare, scan
from h3q.validation.execute import execute_layer
from h3q.validation.result import Validation
from h3q.validation.subject import Source, Subject

_MAY_BE_ALL_ZEROS = ("bias", "mask_token")  # the ends of their names; the audio VAE's zero_k_bias always is


@dataclass
class ValueChecker:
    """Checks a subject's values, and notes the counts, errors and warnings in ``result``."""

    subject: Subject
    source: Source | None
    device: torch.device | None  # where to run each quantized layer, if anywhere
    allow_zeros: bool
    result: Validation
    _findings: list[Finding] = field(default_factory=list)

    def check_all(self, reporter: ConsoleReporter) -> list[Finding]:
        """Check every well-formed tensor, and return the faults."""
        layers = self.subject.inventory.layers.values()
        quantized = [layer for layer in layers if layer.format]
        dense = self._dense_tensors()
        total = sum(layer.tensors["weight"].nbytes for layer in quantized) + sum(t.nbytes for t in dense.values())
        with reporter.bar("checking", total) as advance:
            for layer in quantized:
                with self._noting_source_holes():
                    self._check_quantized(layer)
                advance(layer.tensors["weight"].nbytes)
            for layer in layers:
                if self._was_pruned and ".adaln_proj." in layer.name and "adaln_t_table" in dense:
                    with self._noting_source_holes():
                        self._check_pruned(layer)
            for name, tensor in dense.items():
                with self._noting_source_holes():
                    self._check_dense(name, tensor)
                advance(tensor.nbytes)
        return self._findings

    @property
    def _was_pruned(self) -> bool:
        return self.source is not None and self.subject.pruned and not self.source.pruned

    def _dense_tensors(self) -> dict[str, Stored]:
        """Return the float tensors that the inventory found nothing wrong with, apart from quantized layers' scales."""
        inventory = self.subject.inventory
        tensors = self.subject.tensors
        names = [f"{name}.weight" for name, layer in inventory.layers.items() if not layer.format]
        if self.subject.architecture:
            names += self.subject.architecture.other_tensors()
        else:
            names += [name for name in tensors if name.endswith(".bias") or _layer_of(name) not in inventory.layers]
        faulty = {finding.name for finding in inventory.findings}
        return {name: tensors[name] for name in names if name not in faulty and tensors[name].dtype in FLOATS}

    def _source_for(self, name: str) -> Source | None:
        """Return the source, unless this tensor can't be compared with it."""
        return None if self.source is None or name in self.source.incomparable else self.source

    def _check_quantized(self, layer: Layer) -> None:
        tensors = layer.load("cpu")
        source = self._source_for(f"{layer.name}.weight")
        damage = scan.scan_quantized(layer, tensors)
        if damage is None and source is None and not self.allow_zeros:
            hole = find_hole(layer, FOR_VALIDATING)
            damage = Finding(layer.name, hole.problem) if hole else None
        if damage:
            self._findings.append(damage)
            return
        if source:
            comparison = compare.compare_quantized(layer, tensors, source)
            self._record(layer.name, comparison)
            if comparison.source_is_zero and not (self.allow_zeros or is_gate(layer.name)):
                self._findings.append(Finding(layer.name, "is all zeros in the source, as in an unfinished download"))
        if self.device:
            self._report(execute_layer(layer, tensors, self.device))
            self.result.checks["layers_executed"] += 1

    def _check_pruned(self, layer: Layer) -> None:
        assert self.source is not None
        if layer.format:
            self._findings.append(Finding(layer.name, "is quantized, but a pruned AdaLN must stay dense"))
        elif not any(name.startswith((f"{layer.name}.", "time_embedder.")) for name in self.source.incomparable):
            self._record(layer.name, compare.compare_pruned(self.subject, self.source, layer.name))

    def _check_dense(self, name: str, tensor: Stored) -> None:
        source = None if self._was_pruned and "adaln" in name else self._source_for(name)
        oddity = scan.scan_dense(name, tensor)
        if source is None:
            hole = None if oddity else self._dense_hole(name, tensor)
            self._report(Finding(name, hole.problem) if hole else oddity)
            return

        self.result.checks["dense_tensors_checked"] += 1
        if change := compare.compare_dense(name, tensor, source):
            self.result.checks["dense_tensors_changed"].append(name)
            self._findings.append(change)
        elif oddity:  # a faithful copy of an odd value is the source's own
            self.result.warnings.append(f"{oddity}, as it does in the source")
        elif hole := self._dense_hole(name, tensor):
            finding = Finding(name, f"{hole.problem}; the source is the same")
            if hole.certain or self.subject.transformer:
                self._findings.append(finding)
            else:  # an autoencoder has tensors that start out as zeros
                self.result.warnings.append(str(finding))

    def _dense_hole(self, name: str, tensor: Stored) -> Hole | None:
        if self.allow_zeros or not tensor.shape:
            return None
        layer = _layer_of(name) or name
        arch = self.subject.architecture
        head_rows = tensor.shape[0] // arch.pdd_steps if arch and layer in HEADS else None
        strictness = FOR_LOADING if self.source else FOR_VALIDATING  # dead rows that the source has too are its own
        hole = find_hole(Layer(layer, tensor.shape, None, {"weight": tensor}), strictness, head_rows)
        if hole and hole.all_zeros and name.endswith(_MAY_BE_ALL_ZEROS):
            return None
        return hole

    def _record(self, name: str, comparison: compare.Comparison) -> None:
        self.result.checks["layer_errors"][name] = comparison.error if math.isfinite(comparison.error) else None
        self._report(comparison.finding)

    def _report(self, finding: Finding | None) -> None:
        if finding:
            self._findings.append(finding)

    @contextmanager
    def _noting_source_holes(self) -> Iterator[None]:
        """Make a fault of a hole that reading the source meets: a faithful copy of one is no better."""
        try:
            yield
        except HoleError as error:
            self._findings.append(Finding(error.layer, f"in the source, it {error.problem}; download that again"))


def _layer_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]
