"""The outcome of a validation."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from h3q import __version__

SCHEMA = "h3q-validation-v1"


def _no_checks() -> dict[str, Any]:
    return {
        "quantized_linear_count": 0,
        "markers_present": False,
        "dense_tensors_checked": 0,
        "dense_tensors_changed": [],
        "detected_config": None,
        "native_cpu_strict_load": {"status": "not_requested"},
        "layer_errors": {},
        "layers_executed": 0,
    }


@dataclass
class Validation:
    """What ``validate`` found. The fields are those of the receipt."""

    path: Path
    format: str | None = None  # that of most quantized layers; "float" if there are none
    errors: list[str] = field(default_factory=list)  # each starts with the name of what is faulty
    warnings: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    loads_in: dict[str, str] = field(default_factory=dict)
    source: dict[str, Any] | None = None
    quantized: dict[str, Any] = field(default_factory=dict)
    checks: dict[str, Any] = field(default_factory=_no_checks)

    @property
    def passed(self) -> bool:
        """Whether no fault was found."""
        return not self.errors

    def lines(self) -> list[str]:
        """Return the outcome as text, with the verdict last."""
        return [
            *(f"fault: {error}" for error in self.errors),
            *(f"warning: {warning}" for warning in self.warnings),
            *(f"not checked: {what}" for what in self.not_checked),
            *(f"loads in {program}: {answer}" for program, answer in self.loads_in.items()),
            self._verdict(),
        ]

    def as_receipt(self) -> dict[str, Any]:
        """Return the outcome ready for JSON."""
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

    def _verdict(self) -> str:
        if self.errors:
            faults = "1 fault" if len(self.errors) == 1 else f"{len(self.errors)} faults"
            return f"failed: {self.path} has {faults}. Unless a fault says otherwise, download or make it again."
        contents = "float"
        if self.format != "float":
            contents = f"{self.checks['quantized_linear_count']} layers in {self.format}"
        verdict = f"passed: {self.path}, {contents}"
        if worst := max(self.checks["layer_errors"].values(), default=None):
            verdict += f", at most {worst:.2%} from the source"
        return verdict
