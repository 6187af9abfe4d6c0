"""Opening the video and audio VAEs."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio

from h3q.checkpoint.inventory import Layer, TensorInventory
from h3q.checkpoint.io.container import Container, read_container
from h3q.checkpoint.io.stored import Stored, is_folder
from h3q.checkpoint.kinds import AUDIO, VIDEO
from h3q.checkpoint.layouts import vae as vae_layout
from h3q.checkpoint.layouts.component_rows import select_rows, swap_halves
from h3q.checkpoint.layouts.derived import as_float, derived
from h3q.checkpoint.quant_metadata import QuantMetadata
from h3q.errors import H3QError, printable
from h3q.loading.component_weights import REMEDIES, ComponentFile, ExpectedShapes, take_component_inventory
from h3q.loading.empty_model import empty_model
from h3q.loading.latent_statistics import AUDIO_STATISTICS, VIDEO_STATISTICS
from h3q.loading.vae_config import read_vae_config, vae_weights_path
from h3q.models.component import Component

log = logging.getLogger(__name__)

_RELEASED_DEPTH = 36
_MAX_LATENT_CHANNELS = 4096


def open_video_vae(path: Path, settings: Path | None, device: torch.device, *, absent: bool = False) -> Component:
    """Open a video VAE and account for its tensors, without reading any weight.

    Args:
        path: a safetensors or GGUF file, or the VAE's folder in diffusers' or MiniMax's layout.
        settings: such a folder, whose config replaces the released model's.
        device: where it will run. On a GPU the decoder's products are in FP16, the dtype in which it is published.
        absent: stand in for a file that hasn't been downloaded. The result can only be planned.
    """
    config = read_vae_config(settings)
    product_dtype = torch.float16 if device.type == "cuda" else torch.float32
    if absent:
        return _stand_in(path, AutoencoderKLMiniMaxH3, config.entries, product_dtype)

    file = ComponentFile.find(path, read_container(vae_weights_path(path)), VIDEO)
    tensors = file.tensors(vae_layout.video_name)
    tensors.pop(vae_layout.TRAINING_ONLY, None)
    entries = config.entries | _take_statistics(path, tensors, config.entries, VIDEO_STATISTICS)
    if not is_folder(path):
        entries["decoder_num_layers"] = _decoder_depth(path, tensors, entries)
    model = _empty_vae(path, AutoencoderKLMiniMaxH3, entries)
    expected = ExpectedShapes.of(model)
    _check_sizes(path, VIDEO, tensors, expected, ("decoder.norm_out", "decoder.proj_out"))

    declared = file.declarations(tensors, vae_layout.video_name)
    if vae_layout.is_native_video(file.container.tensors):
        inventory = _native_video_inventory(declared, expected, model.config.decoder_attention_head_dim)
    else:
        inventory = take_component_inventory(declared, expected)
    dtype = _dtypes(model, product_dtype)
    return Component(path, file.container, model, declared.tensors, inventory, dtype, config.files)


def open_audio_vae(path: Path, settings: Path | None, *, absent: bool = False) -> Component:
    """Open an audio VAE and account for its tensors. The arguments are those of ``open_video_vae``."""
    config = read_vae_config(settings)
    if absent:
        return _stand_in(path, AutoencoderKLMiniMaxH3Audio, config.entries, torch.float32)

    file = ComponentFile.find(path, read_container(vae_weights_path(path)), AUDIO)
    tensors = file.tensors(vae_layout.audio_name)
    entries = config.entries | _take_statistics(path, tensors, config.entries, AUDIO_STATISTICS)
    model = _empty_vae(path, AutoencoderKLMiniMaxH3Audio, entries)
    expected = ExpectedShapes.of(model)
    _check_sizes(path, AUDIO, tensors, expected, ("dec_in_proj",))

    for module in model.modules():
        if hasattr(module, "weight_g"):
            module.register_forward_pre_hook(_keep_empty_rows_zero)
    _add_missing_filters(tensors, model)
    tensors = vae_layout.with_weight_norm(tensors, expected.others)
    declared = file.declarations(tensors, vae_layout.audio_name)
    inventory = take_component_inventory(declared, expected)
    return Component(
        path,
        file.container,
        model,
        declared.tensors,
        inventory,
        _dtypes(model, torch.float32),
        config.files,
        dequantized_layers=frozenset(expected.linears),  # they are few, and its attention reads a weight directly
    )


def _stand_in(path: Path, model_class: Any, entries: dict[str, Any], product_dtype: torch.dtype) -> Component:
    model = empty_model(path, lambda: model_class.from_config(entries))
    expected = ExpectedShapes.of(model)
    declared = QuantMetadata({name: Stored("BF16", tuple(tensor.shape)) for name, tensor in model.state_dict().items()})
    inventory = take_component_inventory(declared, expected)
    return Component(path, Container(), model, declared.tensors, inventory, _dtypes(model, product_dtype))


def _take_statistics(
    path: Path, tensors: dict[str, Stored], entries: Mapping[str, Any], released: Mapping[str, Sequence[float]]
) -> dict[str, Any]:
    """Remove the latent statistics from ``tensors`` and return them; failing that the config's, or the released."""
    statistics = {}
    for key in vae_layout.STATISTICS:
        tensor = tensors.pop(key, None)
        if tensor is None:
            statistics[key] = entries.get(key) or released[key]
        elif tensor.count <= _MAX_LATENT_CHANNELS:
            statistics[key] = as_float(tensor).load().flatten().tolist()
        else:
            raise _bad_statistics(path, key)
    return statistics


def _empty_vae(path: Path, model_class: Any, entries: dict[str, Any]) -> Any:
    model = empty_model(path, lambda: model_class.from_config(entries))
    for key in vae_layout.STATISTICS:
        values = entries[key]
        lowest = 0 if key == "latents_std" else -math.inf
        if not isinstance(values, list | tuple) or len(values) != model.config.latent_channels:
            raise _bad_statistics(path, key)
        if not all(isinstance(value, int | float) and lowest < value < math.inf for value in values):
            raise _bad_statistics(path, key)
    return model


def _bad_statistics(path: Path, key: str) -> H3QError:
    return H3QError(f"{path} or its config has a {key} that is not one usable number a channel. Download it again.")


def _decoder_depth(path: Path, tensors: Mapping[str, Stored], entries: Mapping[str, Any]) -> Any:
    """Return the number of decoder blocks in a file. Distilled "light" VAEs have fewer than the released one."""
    depth = vae_layout.decoder_depth(tensors)
    usual = entries.get("decoder_num_layers", _RELEASED_DEPTH)
    if not depth or not isinstance(usual, int):
        return usual
    if depth < usual:
        log.warning("%s is a lighter decoder, of %d blocks rather than %d", printable(path), depth, usual)
    return depth


def _check_sizes(
    path: Path, kind: str, tensors: Mapping[str, Stored], expected: ExpectedShapes, modules: Sequence[str]
) -> None:
    """Refuse a sound VAE of other sizes, which the inventory would call faulty. In one, weight and bias agree."""
    for module in modules:
        weight = tensors.get(f"{module}.weight")
        bias = tensors.get(f"{module}.bias")
        wanted = expected.others[f"{module}.bias"]
        if weight and bias and weight.shape[:1] == bias.shape != wanted:
            sizes = f"{module} has {bias.count} outputs, not {wanted[0]}"
            raise H3QError(f"{path} is a variant of the {kind} that h3q can't run: {sizes}. {REMEDIES[kind]}")


def _native_video_inventory(declared: QuantMetadata, expected: ExpectedShapes, head_dim: int) -> TensorInventory:
    """Account for a file in MiniMax's layout as it is stored, then put its sound layers into diffusers' row orders."""
    attentions = [name.removesuffix(".to_q") for name in expected.linears if name.endswith(".attn.to_q")]
    for attention in attentions:
        for part in "qkv":
            rows, columns = expected.linears.pop(f"{attention}.to_{part}")
            del expected.others[f"{attention}.to_{part}.bias"]
        expected.linears[f"{attention}.to_qkv"] = (3 * rows, columns)
        expected.others[f"{attention}.to_qkv.bias"] = (3 * rows,)
    inventory = take_component_inventory(declared, expected)

    for name, layer in list(inventory.layers.items()):
        if name.endswith(".attn.to_qkv"):
            replacements = _split_qkv(layer, head_dim)
        elif name.endswith(".ff.net.0.proj"):
            replacements = [swap_halves(layer)]
        else:
            continue
        del inventory.layers[name]
        for suffix in layer.tensors:
            del declared.tensors[f"{name}.{suffix}"]
        for new in replacements:
            inventory.layers[new.name] = new
            declared.tensors |= {f"{new.name}.{suffix}": tensor for suffix, tensor in new.tensors.items()}
    return inventory


def _split_qkv(layer: Layer, head_dim: int) -> list[Layer]:
    """Split a layer whose rows are Q, K and V for each head in turn."""
    layers = []
    for position, part in enumerate("qkv"):
        starts = range(position * head_dim, layer.shape[0], 3 * head_dim)
        selected = select_rows(layer, [range(start, start + head_dim) for start in starts])
        layers.append(replace(selected, name=layer.name.replace("to_qkv", f"to_{part}")))
    return layers


def _keep_empty_rows_zero(module: Any, inputs: object) -> None:
    """Undo weight norm's 0 / 0 in the rows that a file's rounding has emptied."""
    module.weight.masked_fill_(module.weight_g == 0, 0)


def _add_missing_filters(tensors: dict[str, Stored], model: Any) -> None:
    """Use the model's own resampling filters, as ComfyUI does, if a file leaves them all out. They aren't trained."""
    filters = {name: buffer for name, buffer in model.named_buffers() if name.endswith(".filter")}
    if not filters.keys() & tensors.keys():
        for name, buffer in filters.items():
            tensors[name] = derived("F32", tuple(buffer.shape), buffer.float)


def _dtypes(model: Any, product_dtype: torch.dtype) -> Callable[[str], torch.dtype]:
    """Return the function that gives the dtype of a layer or tensor, by its name."""
    fp32_modules = set(model._keep_in_fp32_modules)
    return lambda name: torch.float32 if fp32_modules & set(name.split(".")) else product_dtype
