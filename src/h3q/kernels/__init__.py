"""Operations on tensors. Each has a PyTorch twin that specifies it, and most have a kernel in ``triton/``."""
