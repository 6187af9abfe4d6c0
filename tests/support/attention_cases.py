"""Inputs for judging approximate attention, and the exact result."""

import torch


def exact(q, k, v):
    """Return attention worked out in FP32."""
    heads = zip(*(x.flatten(0, 1).float() for x in (q, k, v)), strict=True)
    out = [(a @ b.T * a.shape[1] ** -0.5).softmax(1) @ c for a, b, c in heads]
    return torch.stack(out).view(q.shape).double()


def gaussian(tokens, heads, device, head_dim=128):
    """Return Q, K and V as standard normal noise."""
    return torch.randn(3, 1, heads, tokens, head_dim, device=device).bfloat16()


def block_49(tokens, heads, device):
    """Return Q, K and V like those of H3's last block.

    They have a strong mean, and two huge norm weights whose channels swamp one head in fourteen.
    """
    row = torch.arange(tokens, device=device)
    positions = torch.stack((row // 1008, row // 42 % 24, row % 42), dim=1)
    angles = (positions[:, :, None] * 1e4 ** -(torch.arange(16, device=device) / 16)).flatten(1)

    def draw(share):
        common = torch.randn(heads, 1, 128, device=device)
        own = torch.randn(heads, tokens, 128, device=device)
        return share * common + (1 - share**2) ** 0.5 * own

    def normed(peaks, usually, at_worst):
        x = draw(0.7)
        gain = torch.full((128,), 2.3, device=device)
        gain[[82, 19]] = gain.new_tensor(peaks)
        x[:, :, [82, 19]] *= torch.where(torch.arange(heads, device=device) % 14 == 0, at_worst, usually)[:, None, None]
        a, b, rest = (x * x.square().mean(2, keepdim=True).rsqrt() * gain).tensor_split((48, 96), dim=2)
        return torch.cat((a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest), dim=2)

    q = normed((33.75, 27.9), 0.2, 2.0)
    k = normed((37, 30.75), 0.3, 12.0)
    v = 45 * draw(0.35)
    return torch.stack((q, k, v))[:, None].bfloat16()
