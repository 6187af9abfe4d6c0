"""Run by ComfyUI's Python: merge adapters into a model's tensors with ComfyUI's own arithmetic.

Arguments: ComfyUI's folder, the model, then the adapters. Each result is saved beside its adapter, as NAME.merged.
"""

import sys


def main(root, model, *adapters):
    sys.path.insert(0, root)
    from comfy.cli_args import args

    args.cpu = True
    import comfy.lora
    from safetensors.torch import load_file, save_file

    tensors = load_file(model)
    modules = {f"diffusion_model.{name.removesuffix('.weight')}": name for name in tensors}
    for adapter in adapters:
        patches = comfy.lora.load_lora(load_file(adapter), modules)
        merged = {
            name: comfy.lora.calculate_weight([(1.0, patch, 1.0, None, None)], tensors[name].clone(), name)
            for name, patch in patches.items()
        }
        save_file(merged, f"{adapter}.merged")


if __name__ == "__main__":
    main(*sys.argv[1:])
