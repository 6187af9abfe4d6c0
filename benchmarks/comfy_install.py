"""Build the ComfyUI folder for comfy_examples.py: random weights with the published names, formats and sizes."""

import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from h3q.checkpoint import published
from h3q.checkpoint.kinds import AUDIO, TEXT, TRANSFORMER, VIDEO

TOKENIZER = "comfy/text_encoders/qwen25_tokenizer"
STAMP = "random-weights.txt"  # says which size the folder's files have
MINIATURE_TRANSFORMER = {"num_layers": 2, "token_refiner_num_layers": 1, "hidden_size": 256, "num_attention_heads": 2}
MINIATURE_TRANSFORMER |= {"ffn_hidden_size": 256, "text_dim": 32}
MINIATURE_CONFIGS = {
    "text_encoder": {
        "text_config": {
            "vocab_size": 151936,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]},
        },
        "vision_config": {
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [0],
        },
    },
    "vae": {
        "block_out_channels": [8] * 6,
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "decoder_num_layers": 2,
        "decoder_num_attention_heads": 1,
    },
    "audio_vae": {"encoder_dim": 2, "latent_dim": 64, "num_attention_heads": 2, "decoder_dim": 128},
}


def build(folder, official, tasks, *, miniature, share_transformers):
    """Write whichever files the tasks need and the folder lacks, and print each size beside the published one."""
    claim(folder, "miniature" if miniature else "full size")
    models = folder / "models"
    (folder / TOKENIZER).mkdir(parents=True, exist_ok=True)
    for name in published.TOKENIZER_FILES:
        shutil.copyfile(official / name, folder / TOKENIZER / name.rpartition("/")[2])
    if miniature:
        for name, config in MINIATURE_CONFIGS.items():
            (folder / "configs" / name).mkdir(parents=True, exist_ok=True)
            (folder / "configs" / name / "config.json").write_text(json.dumps(config))

    kinds = (TRANSFORMER, TEXT, VIDEO, AUDIO)
    files = list(dict.fromkeys(published.default_file(kind, task) for kind in kinds for task in tasks))
    transformers = [file for file in files if file.kind == TRANSFORMER]
    linked = transformers[1:] if share_transformers else []
    absent = [file for file in files if file not in linked and not (models / file.path).exists()]
    if absent:
        write_files(folder, absent, miniature)
    for file in linked:
        if not (models / file.path).exists():
            (models / file.path).hardlink_to(models / transformers[0].path)

    print(f"{'file':<58}{'bytes':>16}{'published':>16}")
    for file in files:
        path = models / file.path
        shared = "  (both transformers are one file)" if path.stat().st_nlink > 1 else ""
        print(f"{file.name:<58}{path.stat().st_size:>16,}{file.size:>16,}{shared}", flush=True)


def claim(folder, size):
    """Refuse a folder that this script didn't make, since random files under real names would spoil a real ComfyUI."""
    stamp = folder / STAMP
    if stamp.exists():
        if stamp.read_text() != size:
            sys.exit(f"{folder} holds {stamp.read_text()} files. Give another folder.")
    elif folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} is not empty, and this script didn't make it. Give a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    stamp.write_text(size)


def write_files(folder, files, miniature):
    """Make each file's tensors, on the GPU if there is one, while threads write those that are ready."""
    needed = 0 if miniature else sum(file.size for file in files)
    free = shutil.disk_usage(folder).free
    if needed > free:
        sys.exit(f"{folder} has {free / 1e9:.1f} GB free, not {needed / 1e9:.1f}. Try --share-transformers.")

    start = time.perf_counter()
    import full_size  # slow to import, and not needed for a folder that is complete
    import torch

    torch.manual_seed(0)
    configs = MINIATURE_CONFIGS if miniature else {}
    architecture = replace(full_size.PRUNED, **MINIATURE_TRANSFORMER) if miniature else full_size.PRUNED
    makers = {
        TRANSFORMER: lambda: full_size.transformer_tensors(architecture),
        TEXT: lambda: full_size.awq_text_encoder_tensors(folder / "configs" / "text_encoder" if miniature else None),
        VIDEO: lambda: full_size.video_vae_tensors(configs.get("vae")),
        AUDIO: lambda: full_size.audio_vae_tensors(configs.get("audio_vae")),
    }
    with ThreadPoolExecutor(len(files)) as pool:
        writes = []
        for file in files:
            path = folder / "models" / file.path
            path.parent.mkdir(parents=True, exist_ok=True)
            writes.append(pool.submit(full_size.write, path, makers[file.kind]()))
        for write in writes:
            write.result()
    torch.cuda.empty_cache()
    print(f"built {len(files)} files in {time.perf_counter() - start:.0f} s")
