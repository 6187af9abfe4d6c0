"""Full-size headers, on sparse files that take no disk."""

import hashlib
import json
import math
import sys

import pytest

import h3q
from h3q.checkpoint.inventory import take_inventory
from h3q.checkpoint.io.container import build_header
from h3q.checkpoint.source import open_checkpoint
from h3q.quantization.plan import plan_conversion
from h3q.validation import structure
from support.sources import DATA

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="files aren't sparse by default")
LIST = json.loads((DATA / "h3-tensors.json").read_text())


def sparse_source(variant, path):
    entries = {"__metadata__": LIST["variants"][variant]["metadata"]}
    end = 0
    for group in LIST["variants"][variant]["groups"]:
        for pattern, (dtype, shape) in LIST["groups"][group].items():
            for name in dict.fromkeys(pattern.format(block=i, refiner=i % 2) for i in range(50)):
                start = end
                end = end + math.prod(shape) * (4 if dtype == "F32" else 2)
                entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return path


def sparse_output(plan, path):
    header, offsets = build_header(plan.tensors, plan.metadata)
    with path.open("wb") as file:
        file.write(header)
        for name in (name for name in plan.tensors if name.endswith("comfy_quant")):
            file.seek(len(header) + offsets[name])
            file.write(plan.tensors[name].read())
        file.truncate(len(header) + sum(tensor.nbytes for tensor in plan.tensors.values()))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("variant", LIST["variants"])
@pytest.mark.parametrize("format", ["int8", "fp8", "nvfp4", "w4a8"])
def test_each_variant_in_each_format(cli, tmp_path, variant, format):
    expected = LIST["variants"][variant]
    source = sparse_source(variant, tmp_path / "source")
    summary = h3q.inspect(source)
    assert (summary["variant"], summary["faults"]) == (variant, [])
    assert (summary["architecture"], summary["tensor_count"]) == (expected["detected"], expected["tensor_count"])

    path = sparse_output(plan_conversion(open_checkpoint(source), format), tmp_path / "output")
    summary = json.loads(cli("inspect", path, "--json")[1])
    count = 250 if variant == "omniref" else 200
    assert (summary["formats"], summary["faults"], summary["architecture"]) == (
        {format: count},
        [],
        expected["detected"],
    )
    assert f"{format} ({count} layers)" in cli("inspect", path)[1]
    checkpoint = open_checkpoint(path)
    assert (
        structure.expected_quantized(checkpoint, found := take_inventory(checkpoint), set()) == found.quantized.keys()
    )


@pytest.mark.parametrize("variant", ["pruned", "base"])
def test_pruned_int8_has_the_published_header(tmp_path, variant):
    plan = plan_conversion(open_checkpoint(sparse_source(variant, tmp_path / "source")), "int8", prune=True)
    header, _ = build_header(plan.tensors, {})
    assert hashlib.sha256(header).hexdigest() == "8232b3c428e54591c286b5eee3eaba840f03d2cd2cb359ec09dd2558974ddc74"
    assert len(header) + sum(tensor.nbytes for tensor in plan.tensors.values()) == 20_970_379_616
