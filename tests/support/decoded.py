"""The float values that h3q finds in a transformer file, to compare with what the file was made from."""

import torch

from h3q.checkpoint.inventory import validated_layers
from h3q.checkpoint.source import open_checkpoint
from h3q.formats import codec


def decoded_tensors(path, **options):
    """Return every tensor under its native name, in FP32."""
    checkpoint = open_checkpoint(path, **options)
    values = {name: checkpoint.tensors[name].load().float() for name in checkpoint.architecture.other_tensors()}
    for name, layer in validated_layers(checkpoint).items():
        tensors = layer.load("cpu")
        weight = codec.decode(tensors, layer.format, layer.shape) if layer.format else tensors["weight"]
        values[f"{name}.weight"] = weight.float()
    return values


def assert_holds(path, expected, tolerance=0.0, **options):
    """Assert that a file opens as these tensors, each within a relative L2 error."""
    values = decoded_tensors(path, **options)
    assert values.keys() == expected.keys()
    for name, value in values.items():
        wanted = expected[name].float()
        assert torch.dist(value, wanted) <= tolerance * wanted.norm(), name
