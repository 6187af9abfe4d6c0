"""Running the checks that a request allows, and saying which it didn't."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from h3q.checkpoint.architecture import BLOCK_LINEAR
from h3q.checkpoint.hosts import host_support
from h3q.checkpoint.record import matching
from h3q.checkpoint.source import Checkpoint, PathLike, open_checkpoint
from h3q.checkpoint.survey import Finding, Layer, Survey, sound_layers, survey
from h3q.errors import H3QError
from h3q.formats.layout import COMFY_NAMES, FLOATS
from h3q.kernels.backend import pick_device
from h3q.report import Report
from h3q.validation import compare, scan, structure
from h3q.validation.comfy import check_in_comfyui
from h3q.validation.execute import execute as execute_layer
from h3q.validation.receipt import Validation, check_receipt_path, file_entry

_PRUNED_FIELDS = {"timestep_input_dim", "time_embed_hidden_size", "time_embed_dim", "adaln_curve_grid"}


def validate(
    dst: PathLike,
    *,
    src: PathLike | None = None,
    format: str | None = None,
    keep: Sequence[str] = (),
    qkv_order: str | None = None,
    sha256: str | None = None,
    execute: bool = False,
    device: str | torch.device | None = None,
    comfy_root: PathLike | None = None,
    comfy_python: PathLike | None = None,
    receipt: PathLike | None = None,
    force: bool = False,
    progress: bool = True,
) -> Validation:
    """Check a transformer checkpoint. Faults are listed in the result; a file that can't be opened is an error.

    Args:
        dst: the checkpoint to check.
        src: the float checkpoint that it was made from, to compare every value with.
        format: the format that its quantized layers must have.
        keep: block linears that may be dense, for files that h3q didn't write.
        qkv_order: the order of the source's QKV rows, if not the usual one.
        sha256: the hash that the file must have.
        execute: run every quantized layer on ``device`` and compare with the float result.
        comfy_root: a ComfyUI folder, whose detector and loader must accept the file.
        comfy_python: the Python that runs it; by default the one in its folder, or this one.
        receipt: write the outcome here as JSON, with hashes.
        force: let the receipt replace a file that is not a receipt.
    """
    if format not in (None, *COMFY_NAMES, "gguf"):
        raise H3QError(f"'{format}' is not a format. Choose from {', '.join(COMFY_NAMES)}, gguf.")
    if sha256 is not None and not re.fullmatch(r"[0-9a-f]{64}", sha256 := sha256.strip().lower()):
        raise H3QError("--sha256 is not 64 hexadecimal digits. Copy the whole hash from the download page.")
    result, report = Validation(Path(dst).expanduser(), format), Report(progress)
    receipt = Path(receipt).expanduser() if receipt else None
    if receipt:
        check_receipt_path(receipt, [Path(path).expanduser() for path in (dst, src) if path], force=force)
    try:
        checkpoint = open_checkpoint(dst, qkv_order if src is None else None)
        source = None if src is None else _open_source(src, qkv_order)
    except H3QError as error:
        if receipt:
            result.errors.append(str(error))
            result.write(receipt)
        raise
    if receipt:
        check_receipt_path(receipt, checkpoint.files + (source.files if source else []), force=force)

    found = survey(checkpoint)
    findings = found.findings + list(_check_structure(checkpoint, found, format, keep, result))
    findings += (mismatches := list(_check_same_model(checkpoint, source)) if source else [])
    comparable = None if mismatches else source
    findings += _check_values(checkpoint, found, comparable, pick_device(device) if execute else None, result, report)
    result.quantized = file_entry(checkpoint, report, hashed=bool(receipt or sha256))
    result.source = file_entry(source, report, hashed=bool(receipt)) if source else None
    if sha256 and sha256 != result.quantized["sha256"]:
        findings.append(Finding("sha256", f"is {result.quantized['sha256']}, not {sha256}"))
    result.loads_in = {
        host: answer + "; but it has the faults above" * bool(findings and answer.startswith("yes"))
        for host, answer in host_support(checkpoint, found).items()
    }
    if comfy_root:
        python = Path(comfy_python).expanduser() if comfy_python else None
        comfy = check_in_comfyui(checkpoint, Path(comfy_root).expanduser().resolve(), python)
        result.checks |= {"detected_config": comfy.detected, "native_cpu_strict_load": comfy.load}
        findings += comfy.findings

    result.errors = [str(finding) for finding in findings]
    result.warnings += [*structure.cautions(found), *filter(None, [(source or checkpoint).qkv_note])]
    skipped = {
        "values against the source: row order, rotation, nibble order, swizzling, stale bytes (--src)": comparable,
        "a known hash (--sha256)": sha256,
        "running the layers (--execute)": execute,
        "loading in ComfyUI (--comfy-root)": comfy_root,
    }
    result.not_checked = [what for what, done in skipped.items() if not done]
    if receipt:
        result.write(receipt)
    return result


def _open_source(src: PathLike, qkv_order: str | None) -> Checkpoint:
    source = open_checkpoint(src, qkv_order)
    if any(layer.format for layer in sound_layers(source).values()):
        raise H3QError(f"{source.path} is quantized, so it can't be the source. Give --src the BF16 checkpoint.")
    return source


def _check_structure(
    checkpoint: Checkpoint, found: Survey, format: str | None, keep: Sequence[str], result: Validation
) -> Iterator[Finding]:
    names = Counter("gguf" if fmt.is_gguf else fmt.name for fmt in found.quantized.values())
    result.format = format or next((name for name, _ in names.most_common()), "float")
    kept = {*checkpoint.record.kept, *matching(filter(BLOCK_LINEAR.fullmatch, checkpoint.architecture.linears()), keep)}
    expected = structure.expected_quantized(checkpoint, found, kept) if result.format != "float" else set()
    # Each GGUF converter chooses its own layers.
    free = checkpoint.layout == "gguf" and format in (None, "gguf")
    result.checks["quantized_linear_count"] = len(found.quantized if free else expected)
    result.checks["markers_present"] = free or found.declarations.markers.keys() == expected
    yield from structure.check_layer_set(found, None if free else expected, format)
    yield from structure.check_config(checkpoint)


def _check_same_model(checkpoint: Checkpoint, source: Checkpoint) -> Iterator[Finding]:
    ours, theirs = vars(checkpoint.architecture), vars(source.architecture)
    pruning = checkpoint.architecture.pruned and not source.architecture.pruned
    for name in ours:
        if ours[name] != theirs[name] and not (pruning and name in _PRUNED_FIELDS):
            yield Finding(name, f"is {ours[name]}, but {theirs[name]} in the source; is {source.path} the right one?")


def _check_values(
    checkpoint: Checkpoint,
    found: Survey,
    source: Checkpoint | None,
    device: torch.device | None,
    result: Validation,
    report: Report,
) -> list[Finding]:
    findings: list[Finding] = []
    faulty = {finding.name for finding in found.findings}
    dense_names = [f"{name}.weight" for name, layer in found.layers.items() if not layer.format]
    dense_names += [name for name in checkpoint.architecture.other_tensors() if name not in faulty]
    dense = {name: checkpoint.tensors[name] for name in dense_names if checkpoint.tensors[name].dtype in FLOATS}
    pruning = source is not None and checkpoint.architecture.pruned and not source.architecture.pruned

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
                else:
                    record(name, compare.compare_pruned(checkpoint, source, name))
            advance(packed.get(name, 0))
        for name, tensor in dense.items():
            check_dense(name)
            advance(tensor.nbytes)
    return findings
