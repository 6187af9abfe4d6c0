"""The outcome of a validation, and its JSON form."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

from h3q import __version__
from h3q.checkpoint.io.container import Container, read_json
from h3q.checkpoint.io.stored import OpenFile, Span, Stored
from h3q.console import ConsoleReporter
from h3q.errors import H3QError
from h3q.outputs import atomic_write, check_output

SCHEMA = "h3q-validation-v1"


class Weights(Protocol):
    """A transformer checkpoint, a text encoder or a VAE."""

    @property
    def path(self) -> Path: ...
    @property
    def files(self) -> list[Path]: ...
    @property
    def container(self) -> Container: ...
    @property
    def tensors(self) -> Mapping[str, Stored]: ...


@dataclass
class Validation:
    path: Path
    format: str | None = None  # that of most quantized layers; "float" if there are none
    errors: list[str] = field(default_factory=list)  # each starts with the name of what is faulty
    warnings: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    loads_in: dict[str, str] = field(default_factory=dict)
    source: dict[str, Any] | None = None
    quantized: dict[str, Any] = field(default_factory=dict)
    checks: dict[str, Any] = field(
        default_factory=lambda: {
            "quantized_linear_count": 0,
            "markers_present": False,
            "dense_tensors_checked": 0,
            "dense_tensors_changed": [],
            "detected_config": None,
            "native_cpu_strict_load": {"status": "not_requested"},
            "layer_errors": {},
            "layers_executed": 0,
        }
    )

    @property
    def passed(self) -> bool:
        return not self.errors

    def lines(self) -> list[str]:
        """The outcome as text, verdict last."""
        lines = [f"fault: {error}" for error in self.errors] + [f"warning: {warning}" for warning in self.warnings]
        lines += [f"not checked: {what}" for what in self.not_checked]
        lines += [f"loads in {host}: {answer}" for host, answer in self.loads_in.items()]
        if not self.passed:
            count = f"{len(self.errors)} fault{'s' * (len(self.errors) > 1)}"
            return [
                *lines,
                f"failed: {self.path} has {count}. Unless a fault says otherwise, download or make it again.",
            ]
        worst = max(self.checks["layer_errors"].values(), default=None)
        layers = (
            f"{self.checks['quantized_linear_count']} layers in {self.format}" if self.format != "float" else "float"
        )
        return [*lines, f"passed: {self.path}, {layers}" + (f", at most {worst:.2%} from the source" if worst else "")]

    def as_receipt(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "h3q_version": __version__,
            "created_utc": datetime.now(UTC).isoformat(),
            "format": self.format,
            "source": self.source,
            "quantized": {"path": str(self.path), "sha256": None, "tensor_count": None} | self.quantized,
            "checks": self.checks,
            "errors": self.errors,
            "warnings": self.warnings,
            "not_checked": self.not_checked,
            "loads_in": self.loads_in,
            "result": "passed" if self.passed else "failed",
        }

    def write(self, path: Path) -> None:
        with atomic_write(path, force=True) as partial:
            partial.write_text(json.dumps(self.as_receipt(), indent=2, allow_nan=False) + "\n", encoding="utf-8")


def check_receipt_path(path: Path, inputs: list[Path], *, force: bool) -> None:
    """An earlier receipt is replaced, since leaving it would vouch for a file that may have changed."""
    with suppress(H3QError):
        force = force or (path.is_file() and (not path.stat().st_size or "result" in read_json(path)))
    check_output(path, force=force, inputs=inputs)


def file_entry(checkpoint: Weights, report: ConsoleReporter, *, hashed: bool) -> dict[str, Any]:
    """The hash of shards is that of their bytes end to end, in the order of their names."""
    digest = hashlib.sha256()
    if hashed:
        files = [OpenFile(path) for path in checkpoint.files[checkpoint.container.sharded :]]
        whole = Stored.stacked([Stored("U8", (file.size,), (Span(file, 0, file.size),)) for file in files])
        with report.bar("hashing", whole.nbytes) as advance:
            for piece in whole.pieces():
                digest.update(piece.read())
                advance(piece.nbytes)
    sha256 = digest.hexdigest() if hashed else None
    return {"path": str(checkpoint.path), "sha256": sha256, "tensor_count": len(checkpoint.container.tensors)}
