"""Reading every tensor: for damage, against the source, and through the kernels."""

import math

import torch

from h3q.checkpoint.inventory import Finding, Layer, TensorInventory
from h3q.checkpoint.source import Checkpoint
from h3q.console import ConsoleReporter
from h3q.formats.layout import FLOATS
from h3q.validation import compare, scan
from h3q.validation.execute import execute as execute_layer
from h3q.validation.receipt import Validation, Weights


def _is_pruned(weights: Weights) -> bool:
    return isinstance(weights, Checkpoint) and weights.architecture.pruned


def _others(part: Weights, found: TensorInventory) -> list[str]:
    return [name for name in part.tensors if name.endswith(".bias") or name.rpartition(".")[0] not in found.layers]


def check_values(
    checkpoint: Weights,
    found: TensorInventory,
    source: Weights | None,
    device: torch.device | None,
    result: Validation,
    report: ConsoleReporter,
) -> list[Finding]:
    findings: list[Finding] = []
    faulty = {finding.name for finding in found.findings}
    dense_names = [f"{name}.weight" for name, layer in found.layers.items() if not layer.format]
    others = (
        checkpoint.architecture.other_tensors() if isinstance(checkpoint, Checkpoint) else _others(checkpoint, found)
    )
    dense_names += [name for name in others if name not in faulty]
    dense = {name: checkpoint.tensors[name] for name in dense_names if checkpoint.tensors[name].dtype in FLOATS}
    pruning = source is not None and _is_pruned(checkpoint) and not _is_pruned(source)

    def record(name: str, measured: compare.Measured) -> None:
        result.checks["layer_errors"][name] = measured.error if math.isfinite(measured.error) else None
        findings.extend(filter(None, [measured.finding]))

    def check_quantized(layer: Layer) -> None:
        tensors = layer.load("cpu")
        findings.extend(damage := list(scan.scan_quantized(layer, tensors, holes=source is None)))
        if source and not damage and source.tensors[f"{layer.name}.weight"].shape == layer.shape:
            record(layer.name, compare.compare_quantized(layer, tensors, source))
        if device and not damage:
            findings.extend(execute_layer(layer, tensors, device))
            result.checks["layers_executed"] += 1

    def check_dense(name: str) -> None:
        if source is None or (pruning and "adaln" in name):
            findings.extend(scan.scan_dense(name, dense[name], holes=source is None))
            return
        result.checks["dense_tensors_checked"] += 1
        if changes := list(compare.compare_dense(name, dense[name], source)):
            result.checks["dense_tensors_changed"].append(name)
            findings.extend(changes)
        else:  # a faithful copy of a fault is the source's fault
            result.warnings += [
                f"{odd}, as it does in the source" for odd in scan.scan_dense(name, dense[name], holes=False)
            ]

    packed = {name: found.layers[name].tensors["weight"].nbytes for name in found.quantized}
    with report.bar("checking", sum(packed.values()) + sum(tensor.nbytes for tensor in dense.values())) as advance:
        for name, layer in found.layers.items():
            if layer.format:
                check_quantized(layer)
            if source and pruning and ".adaln_proj." in name and "adaln_t_table" in dense:
                if layer.format:
                    findings.append(Finding(name, "is quantized, but a pruned AdaLN must stay dense"))
                elif isinstance(checkpoint, Checkpoint) and isinstance(source, Checkpoint):
                    record(name, compare.compare_pruned(checkpoint, source, name))
            advance(packed.get(name, 0))
        for name, tensor in dense.items():
            check_dense(name)
            advance(tensor.nbytes)
    return findings
