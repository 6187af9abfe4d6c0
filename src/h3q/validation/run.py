"""Running the checks that a request allows, and saying which it didn't."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from h3q.checkpoint.architecture import BLOCK_LINEAR
from h3q.checkpoint.compatibility import compatibility
from h3q.checkpoint.inventory import Finding, TensorInventory, take_inventory
from h3q.checkpoint.kinds import OTHER_COMPONENTS, TRANSFORMER, identify
from h3q.checkpoint.source import Checkpoint, locate, open_checkpoint, read_any_component
from h3q.console import ConsoleReporter
from h3q.errors import H3QError
from h3q.formats.layout import COMFY_NAMES
from h3q.kernels.backend import pick_device
from h3q.paths import PathLike
from h3q.quantization.keep import matching
from h3q.validation import structure
from h3q.validation.comfy import check_in_comfyui
from h3q.validation.receipt import Validation, Weights, check_receipt_path, file_entry
from h3q.validation.values import check_values

_PRUNED_FIELDS = {"timestep_input_dim", "time_embed_hidden_size", "time_embed_dim", "adaln_curve_grid"}


def validate(
    dst: PathLike,
    *,
    src: PathLike | None = None,
    format: str | None = None,
    keep: Sequence[str] = (),
    model: PathLike | None = None,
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
    """Check a transformer, text encoder or VAE. Faults are in the result; a file that won't open is an error.

    Args:
        dst: the checkpoint to check.
        src: the float checkpoint that it was made from, to compare every value with.
        format: the format that its quantized layers must have.
        keep: block linears that may be dense, for files that h3q didn't write.
        model: a diffusers folder with the sizes of a text encoder or VAE, if they aren't the released ones.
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
    result, report = Validation(Path(dst).expanduser(), format), ConsoleReporter(progress)
    receipt = Path(receipt).expanduser() if receipt else None
    if receipt:
        check_receipt_path(receipt, [Path(path).expanduser() for path in (dst, src) if path], force=force)
    try:
        checkpoint, found = _open(dst, kind := _kind(dst), qkv_order if src is None else None, model)
        source = None if src is None else _open_source(src, kind, qkv_order, model)
        if comfy_root and not isinstance(checkpoint, Checkpoint):
            raise H3QError(f"{dst} is not a transformer, the only part that --comfy-root checks. Leave it out.")
    except H3QError as error:
        if receipt:
            result.errors.append(str(error))
            result.write(receipt)
        raise
    if receipt:
        check_receipt_path(receipt, checkpoint.files + (source.files if source else []), force=force)

    findings, comparable = list(found.findings), source
    names = Counter("gguf" if fmt.is_gguf else fmt.name for fmt in found.quantized.values())
    result.format = format or next((name for name, _ in names.most_common()), "float")
    if isinstance(checkpoint, Checkpoint):
        findings += _check_structure(checkpoint, found, format, keep, result)
        if isinstance(source, Checkpoint) and (mismatches := list(_check_same_model(checkpoint, source))):
            findings, comparable = findings + mismatches, None
    else:  # which layers of these are quantized varies from file to file
        result.checks |= {"quantized_linear_count": len(found.quantized), "markers_present": True}
        if format and format not in names:
            findings.append(Finding("format", f"no layer is {format}"))
    findings += check_values(checkpoint, found, comparable, pick_device(device) if execute else None, result, report)
    result.quantized = file_entry(checkpoint, report, hashed=bool(receipt or sha256))
    result.source = file_entry(source, report, hashed=bool(receipt)) if source else None
    if sha256 and sha256 != result.quantized["sha256"]:
        findings.append(Finding("sha256", f"is {result.quantized['sha256']}, not {sha256}"))
    if isinstance(checkpoint, Checkpoint):
        result.loads_in = {
            host: answer + "; but it has the faults above" * bool(findings and answer.startswith("yes"))
            for host, answer in compatibility(checkpoint, found).items()
        }
        note = (source if isinstance(source, Checkpoint) else checkpoint).qkv_note
        result.warnings += [*structure.cautions(found), *filter(None, [note])]
        if comfy_root:
            python = Path(comfy_python).expanduser() if comfy_python else None
            comfy = check_in_comfyui(checkpoint, Path(comfy_root).expanduser().resolve(), python)
            result.checks |= {"detected_config": comfy.detected, "native_cpu_strict_load": comfy.load}
            findings += comfy.findings

    result.errors = [str(finding) for finding in findings]
    skipped = {
        "values against the source: row order, rotation, nibble order, swizzling, stale bytes (--src)": comparable,
        "a known hash (--sha256)": sha256,
        "running the layers (--execute)": execute,
        "loading in ComfyUI (--comfy-root)": comfy_root or not isinstance(checkpoint, Checkpoint),
    }
    result.not_checked = [what for what, done in skipped.items() if not done]
    if receipt:
        result.write(receipt)
    return result


def _kind(path: PathLike) -> str:
    kind = identify(read_any_component(path).tensors)
    return kind if kind in OTHER_COMPONENTS else TRANSFORMER


def _open(path: PathLike, kind: str, qkv_order: str | None, model: PathLike | None) -> tuple[Weights, TensorInventory]:
    if kind == TRANSFORMER:
        return (checkpoint := open_checkpoint(path, qkv_order, allow_zeros=True)), take_inventory(checkpoint)
    from h3q.loading.any_component import open_component  # it imports diffusers, which takes seconds

    part = open_component(locate(path), kind, Path(model).expanduser() if model else None)
    return part, part.inventory


def _open_source(src: PathLike, kind: str, qkv_order: str | None, model: PathLike | None) -> Weights:
    if _kind(src) != kind:
        raise H3QError(f"{src} is not the {kind}, so it can't be the source. Give --src the BF16 {kind}.")
    source, found = _open(src, kind, qkv_order, model)
    if any(layer.format for layer in found.sound(source.path).values()):
        raise H3QError(f"{source.path} is quantized, so it can't be the source. Give --src the BF16 checkpoint.")
    return source


def _check_structure(
    checkpoint: Checkpoint, found: TensorInventory, format: str | None, keep: Sequence[str], result: Validation
) -> Iterator[Finding]:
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
