"""Run by ComfyUI's Python, in ComfyUI's folder: its own detector, then a strict load on the CPU, block by block.

The request comes on standard input, and the answer goes to the file that it names. This imports nothing from h3q.
"""

import json
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_SMALL = 4096  # markers and scalars, whose values ComfyUI reads before it loads anything


def probe(request: dict[str, Any], answer: dict[str, Any]) -> None:
    sys.path[0] = str(Path.cwd())
    import torch

    import_module("comfy.cli_args").args.cpu = True
    if not (find_spec("comfy.ldm.minimax") and find_spec("comfy.ldm.minimax.model")):
        answer["lacks"] = "MiniMax-H3"
        return
    utils, detection, ops = (import_module(f"comfy.{name}") for name in ("utils", "model_detection", "ops"))
    model_class = import_module("comfy.ldm.minimax.model").MiniMaxH3Model
    answer["started"] = True

    def read(dtype: str, shape: list[int], offset: int, size: int) -> torch.Tensor:
        data = torch.empty(size, dtype=torch.uint8)
        with Path(request["path"]).open("rb") as file:
            file.seek(offset)
            file.readinto(data.numpy().data)
        return data.view(getattr(torch, dtype)).view(shape)

    state, unread = {}, {}
    for name, (dtype, shape, offset, size) in request["tensors"].items():
        if size <= _SMALL:
            state[name] = read(dtype, shape, offset, size)
        else:
            state[name] = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            unread[id(state[name])] = state[name], (dtype, shape, offset, size)
    state, metadata = utils.convert_old_quants(state, "", metadata=request["metadata"])
    prefix = detection.unet_prefix_from_state_dict(state)
    if bare := utils.state_dict_prefix_replace(state, {prefix: ""}, filter_keys=True):
        state, metadata = utils.convert_old_quants(bare, "", metadata=metadata)

    detected = answer["detected"] = detection.detect_unet_config(state, "", metadata=metadata)
    wanted = request["expected"]
    if not detected:
        return
    if wanted["gate_compress"] and "gate_compress" not in detected:
        answer["lacks"] = "gates"
    elif "pdd_steps" in wanted and "pdd_steps" in detected and detected.get("latents_dim") != wanted["latents_dim"]:
        answer["lacks"] = "PDD banks"
    if "lacks" in answer:
        return

    operations = ops.mixed_precision_ops({"mixed_ops": True}, compute_dtype=torch.bfloat16)
    model = model_class(**detected, dtype=torch.bfloat16, device="cpu", operations=operations)
    missing, unexpected = answer["missing_keys"], answer["unexpected_keys"] = [], []
    blocks = [name for name, _ in model.named_modules() if name.rpartition(".")[0].endswith("blocks")]
    for part in (*blocks, ""):
        start = f"{part}." if part else ""
        tensors = {name.removeprefix(start): state.pop(name) for name in list(state) if name.startswith(start)}
        tensors = {name: read(*unread[id(t)][1]) if t.is_meta else t for name, t in tensors.items()}
        module = model.get_submodule(part)
        result = module.load_state_dict(tensors, strict=False)
        # ComfyUI only logs a linear layer that has no weight.
        lost = [f"{name}.weight" for name, m in module.named_modules() if getattr(m, "weight", True) is None]
        missing += [start + name for name in (*result.missing_keys, *lost)]
        unexpected += [start + name for name in result.unexpected_keys]
        if part:
            model.set_submodule(part, torch.nn.Identity())


def main() -> None:
    request = json.load(sys.stdin)
    answer: dict[str, Any] = {}
    try:
        probe(request, answer)
    except Exception as error:
        answer["error"] = f"{type(error).__name__}: {error}"
    Path(request["answer"]).write_text(json.dumps(answer, default=str), encoding="utf-8")


if __name__ == "__main__":
    main()
