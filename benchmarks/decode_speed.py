"""Decoding 1344x768 video beside diffusers' FP16 decoder, on the same weights. Loading isn't timed.

python benchmarks/decode_speed.py FOLDER

FOLDER comes from full_size.py.
"""

import sys
from pathlib import Path

import torch

from h3q.bench.timing import race
from h3q.model.stream import Placement, Stream
from h3q.parts import video_decoder
from h3q.parts.vae import open_video_vae


@torch.no_grad()
def main(folder):
    device, path = torch.device("cuda"), folder / "vae.safetensors"
    vae, theirs = (open_video_vae(path, None, device).checked() for _ in range(2))
    units, tiles = video_decoder.block_units(vae), video_decoder.tile_count(vae, 768, 1344)
    blocks = Stream(units, device, Placement(len(units)))
    latents = torch.randn(1, 24, 72, 48, 84)

    def ours(frames=124):
        clip = latents[:, :, : (frames - 5) // 17 * 5 + 2]
        return list(video_decoder.decode_video(vae, blocks, clip, frames, tiles))

    with theirs.loaded(device, "post_quant_conv", "decoder") as model, torch.autocast("cuda", torch.float16):

        def diffusers():
            return model.decode(latents[:, :, :37].to(device), return_dict=False)[0]

        plain = torch.autocast("cuda", enabled=False)(ours)
        results = race({"h3q": plain, "diffusers": diffusers}, device, 2)
        mean, std = (torch.tensor(x, device=device) for x in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
        expected = ((diffusers()[0].permute(1, 2, 3, 0) * std + mean).clamp(0, 1) * 255).round()
    difference = (torch.cat(ours()).to(device) - expected).abs()
    print(f"difference in 8-bit levels: mean {difference.mean():.3f}, most {difference.max():.0f}")
    results |= race({"h3q, 243 frames": lambda: ours(243)}, device, 1)
    for name, result in results.items():
        print(f"{name:<16}{result.ms / 1000:6.2f} s {result.extra_gib:6.2f} GiB beyond the weights")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
