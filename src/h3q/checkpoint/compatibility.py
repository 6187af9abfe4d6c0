"""Which other programs will load a checkpoint, going by their source code."""

from h3q.checkpoint.inventory import TensorInventory
from h3q.checkpoint.source import Checkpoint

_COMFY, _SD_CPP = "ComfyUI", "stable-diffusion.cpp"


def compatibility(checkpoint: Checkpoint, inventory: TensorInventory) -> dict[str, str]:
    """For each program, a sentence that starts with yes, no or unknown."""
    if inventory.findings:
        return dict.fromkeys((_COMFY, _SD_CPP), "no: it is faulty, so it would fail to load or make noise")
    if checkpoint.layout in ("official", "diffusers") or checkpoint.container.sharded:
        return dict.fromkeys((_COMFY, _SD_CPP), "no: it needs one file in native row order, as h3q quantize writes")
    return {_COMFY: _comfyui(checkpoint, inventory), _SD_CPP: _sd_cpp(checkpoint, inventory)}


def _comfyui(checkpoint: Checkpoint, inventory: TensorInventory) -> str:
    arch, gguf = checkpoint.architecture, checkpoint.layout == "gguf"
    if checkpoint.prefix in ("diffusion_model.", "transformer."):
        return f"no: it doesn't recognise keys that start with {checkpoint.prefix}"
    if arch.pdd_steps > 1 and (gguf or checkpoint.config.get("pdd_steps") != arch.pdd_steps):
        return "no: it needs pdd_steps in the config metadata of a safetensors file"
    if gguf:
        labelled = checkpoint.metadata.get("general.architecture") == "wan"
        return "yes, with ComfyUI-GGUF" if labelled else "no: ComfyUI-GGUF takes only H3 files that are labelled wan"
    newer = ["gates"] * arch.gate_compress + ["PDD heads"] * (arch.pdd_steps > 1)
    newer += ["w6a8"] * any(fmt.name == "w6a8" for fmt in inventory.quantized.values())
    return f"yes, in versions after 0.33, which lacks {' and '.join(newer)}" if newer else "yes"


def _sd_cpp(checkpoint: Checkpoint, inventory: TensorInventory) -> str:
    arch, names = checkpoint.architecture, {fmt.name for fmt in inventory.quantized.values()}
    if arch.pdd_steps > 1:
        return "no: commit 97d29908 refuses PDD heads; later builds are unconfirmed"
    if unsupported := sorted(names & {"nvfp4", "mxfp8"}):
        return f"no: commit 97d29908 can't read {unsupported[0]}; later builds are unconfirmed"
    if inventory.declarations.form == "header":
        return "no: commit 97d29908 ignores formats declared in the header; later builds are unconfirmed"
    for name, fmt in inventory.quantized.items():
        if fmt.name == "int8" and inventory.layers[name].tensors["weight_scale"].count == 1:
            return "no: it needs an INT8 scale for each row"
        needed = {"convrot", "convrot_groupsize"} if fmt.name == "int8" and fmt.rotation > 1 else set()
        needed |= {"group_size"} if fmt.name == "w4a8" else set()
        if needed and (absent := needed - inventory.declarations.fields_of(name).keys()):
            return f"no: it needs {min(absent)} at the top level of each marker"
    if "w6a8" in names:
        return "unknown: w6a8 is unconfirmed"
    if names & {"fp8", "fp8_e5m2"}:
        return "yes, from pull request 1913 on; earlier builds ignore the FP8 scales and make noise"
    gates = "; it ignores the gates" * arch.gate_compress
    return ("yes, in builds after commit 97d29908" if names & {"w4a4", "w4a8"} else "yes") + gates
