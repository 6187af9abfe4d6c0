"""``h3q inspect``: what a checkpoint is, from its header and markers alone."""

from collections import Counter
from typing import Any

from h3q.checkpoint.compatibility import compatibility
from h3q.checkpoint.inventory import take_inventory
from h3q.checkpoint.kinds import OTHER_COMPONENTS, TRANSFORMER, identify
from h3q.checkpoint.quant_metadata import read_quant_metadata
from h3q.checkpoint.source import locate, open_checkpoint, read_any_component
from h3q.errors import H3QError
from h3q.paths import PathLike


def inspect(path: PathLike) -> dict[str, Any]:
    """The component and its sizes and formats and, for a transformer, its variant and architecture. Ready for JSON."""
    container = read_any_component(located := locate(path))
    by_dtype: Counter[str] = Counter()
    for tensor in container.tensors.values():
        by_dtype[tensor.dtype] += tensor.nbytes
    summary: dict[str, Any] = {
        "path": str(located),
        "component": identify(container.tensors) or "unknown",
        "file_bytes": sum(file.stat().st_size for file in container.files),
        "tensor_count": len(container.tensors),
        "bytes_by_dtype": dict(by_dtype.most_common()),
    }
    if summary["component"] == TRANSFORMER:
        checkpoint = open_checkpoint(located)
        found = take_inventory(checkpoint)
        summary |= {
            "variant": checkpoint.architecture.variant,
            "layout": checkpoint.layout,
            "qkv_order_assumed": checkpoint.qkv_note is not None,
            "architecture": checkpoint.architecture.detected(),
            "formats": dict(Counter(fmt.name for fmt in found.quantized.values()).most_common()),
            "loads_in": compatibility(checkpoint, found),
            "faults": [str(finding) for finding in found.findings],
        }
    elif summary["component"] in OTHER_COMPONENTS:
        declared = read_quant_metadata(container.tensors, container.metadata, lambda layer: [layer])
        names, summary["faults"] = Counter[str](), []
        for layer in declared.markers:
            try:
                names.update(fmt.name for fmt in filter(None, [declared.format_of(layer)]))
            except H3QError as error:
                summary["faults"].append(f"{layer}: {error}")
        summary["formats"] = dict(names.most_common())
    return summary | {"metadata": container.metadata}
