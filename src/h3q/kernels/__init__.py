"""Operations on tensors.

Each has a *twin*: a plain PyTorch function, named ``*_torch``, that specifies the result and runs on any device. Most
also have a GPU kernel in ``triton/``. ``backend`` chooses between them, and ``selftest`` compares them.
"""
