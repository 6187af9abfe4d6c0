"""Random arguments for the transformer's forward."""

import torch


def packed_inputs(tokens=300, batch=1, device="cpu", text=7, text_dim=32):
    """Return arguments for the transformer's forward, with the modalities scattered and three timesteps."""
    generator = torch.Generator().manual_seed(1)
    text_rows, audio_rows, video_rows = torch.randperm(tokens, generator=generator).tensor_split((text, text + 10))
    tags = torch.zeros(tokens, dtype=torch.long)
    tags[text_rows], tags[audio_rows] = 1, 2
    inputs = {
        "hidden_states": torch.randn(batch, len(video_rows), 96, generator=generator),
        "audio_hidden_states": torch.randn(batch, len(audio_rows), 32, generator=generator),
        "encoder_hidden_states": torch.randn(batch, text, text_dim, generator=generator),
        "timestep": torch.tensor([0.08, 0.25, 0.999]),
        "timestep_indices": torch.randint(3, (tokens,), generator=generator),
        "token_tags": tags,
        "position_ids": 40 * torch.rand(tokens, 3, generator=generator, dtype=torch.float64),
        "video_indices": video_rows,
        "audio_indices": audio_rows,
        "text_indices": text_rows,
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def h3_inputs(grid=(7, 6, 10), sigma=0.5, device="cpu", batch=1, keyframes=()):
    """Return arguments for 70 rows of text, keyframes, 74 of audio and a video, as diffusers packs them."""
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

    sizes = grid[0], 2 * grid[1], 2 * grid[2], 37, (1, 2, 2), 2
    packed = MiniMaxH3PrepareLayoutStep.build_packed_sequence(torch.ones(70), *sizes, 2, 0, keyframes)
    inputs = dict(
        zip(("position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"), packed, strict=False)
    )
    generator = torch.Generator().manual_seed(1)
    for name, rows, width in (("", "video", 96), ("audio_", "audio", 32), ("encoder_", "text", 32)):
        inputs[f"{name}hidden_states"] = torch.randn(batch, len(inputs[f"{rows}_indices"]), width, generator=generator)
    inputs |= {"timestep": torch.tensor([1 - sigma, 0.7]), "timestep_indices": (inputs["token_tags"] == 2).long()}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def predict(model, inputs):
    """Return the video and audio predictions as one vector."""
    with torch.no_grad():
        return torch.cat([part.flatten() for part in model(**inputs, return_dict=False)])
