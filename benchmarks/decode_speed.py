"""Decoding 1344x768 video beside diffusers' FP16 decoder, on the same weights. Loading isn't timed.

python benchmarks/decode_speed.py FOLDER

FOLDER comes from full_size.py.
"""

import sys
from pathlib import Path

import torch

from h3q.bench.timing import race
from h3q.loading.vae import open_video_vae
from h3q.models import video_decoder
from h3q.runtime.distributed import ParallelGroup
from h3q.runtime.offload import LayerOffloader, Placement


def decoder(path, latents, device):
    vae = open_video_vae(path, None, device).validated()
    units, tiles = video_decoder.block_specs(vae), video_decoder.tile_count(vae, 768, 1344)
    blocks = LayerOffloader(units, device, Placement(len(units)))

    @torch.autocast("cuda", enabled=False)
    def decode(frames=124):
        clip = latents[:, :, : (frames - 5) // 17 * 5 + 2]
        return list(video_decoder.decode_video(vae, blocks, clip, frames, tiles, ParallelGroup()))

    return decode


@torch.no_grad()
def main(folder):
    device, latents = torch.device("cuda"), torch.randn(1, 24, 37, 48, 84)
    ours, int8 = (decoder(folder / f"{name}.safetensors", latents, device) for name in ("vae", "vae_int8"))
    theirs = open_video_vae(folder / "vae.safetensors", None, device)
    with theirs.loaded(device, "post_quant_conv", "decoder") as model, torch.autocast("cuda", torch.float16):

        def diffusers():
            return model.decode(latents.to(device), return_dict=False)[0]

        results = race({"h3q": ours, "h3q, INT8 file": int8, "diffusers": diffusers}, device, 1)
        mean, std = (torch.tensor(x, device=device) for x in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
        chunk = model.decode(latents[:, :, :7].to(device), return_dict=False)[0][0].permute(1, 2, 3, 0)
    results |= race({"h3q, 39 frames": lambda: ours(39)}, device, 1)
    for name, result in results.items():
        print(f"{name:<16}{result.ms / 1000:6.2f} s {result.extra_gib:6.2f} GiB beyond the weights")
    difference = (torch.cat(ours(22)).to(device) - ((chunk * std + mean).clamp(0, 1) * 255).round()).abs()
    print(f"difference from diffusers in 8-bit levels: mean {difference.mean():.3f}, most {difference.max():.0f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
