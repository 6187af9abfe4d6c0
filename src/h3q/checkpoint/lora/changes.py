"""Recognising the kind of adapter that a module's tensors make, and checking that their shapes agree."""

from dataclasses import replace
from pathlib import Path

from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.lora import lazy
from h3q.checkpoint.lora.keys import Module
from h3q.checkpoint.lora.patches import Additive, Dense, Generalized, Hadamard, Kronecker, LowRank, Rotation
from h3q.errors import H3QError, listing
from h3q.formats.layout import FLOATS

OTHER_MODEL = "Use an adapter that was made for this model."

_MAX_ROTATION_BLOCK = 4096


class ModuleReader:
    """Takes a module's tensors one role at a time, so that whatever is left over can be refused."""

    def __init__(self, path: Path, module: Module) -> None:
        self.path = path
        self.module = module
        self._left = dict(module.tensors)

    def unused_keys(self) -> list[str]:
        """Return the keys of the tensors that nothing has taken."""
        return [self.module.keys[role] for role in self._left]

    def has(self, *roles: str) -> bool:
        """Return whether tensors of all these roles are still there."""
        return all(role in self._left for role in roles)

    def take(self, role: str) -> Stored:
        """Return a float tensor."""
        tensor = self._left.pop(role)
        if tensor.dtype not in FLOATS or not tensor.count or not tensor.shape:
            key = self.module.keys[role]
            raise H3QError(f"{self.path} has {key} as {tensor}, which is not a float matrix. Use its BF16 version.")
        return tensor

    def numbers(self, role: str) -> list[float] | None:
        """Return the values of a tensor that holds a setting, such as alpha."""
        tensor = self._left.pop(role, None)
        if tensor is None:
            return None
        if tensor.count > 8:
            raise self.misfit()
        return [float(value) for value in tensor.load().double().flatten()]

    def matrix(self, role: str) -> Stored:
        """Return a tensor as a matrix. A vector is one column, and a 1x1 convolution loses its last axes."""
        tensor = self.take(role)
        if any(size != 1 for size in tensor.shape[2:]):
            raise self.misfit()
        return replace(tensor, shape=(*tensor.shape, 1)[:2])

    def misfit(self, expected: str = "") -> H3QError:
        """Return the error for tensors whose shapes can't be right."""
        shapes = listing([str(tensor) for role, tensor in self.module.tensors.items() if tensor.count > 1], 6, " and ")
        cause = f"which is {expected} here" if expected else "which don't fit together"
        return H3QError(f"{self.path} has factors {shapes} for {self.module.written}, {cause}. {OTHER_MODEL}")

    def factored_change(self) -> tuple[Additive, int | None] | None:
        """Return the module's LoRA, LoKr, LoHa or GLoRA, and the rank that divides its alpha, if any does."""
        if self.has("up", "down"):
            lora = self._lora()
            return lora, lora.rank
        if self._has_kronecker_factor("lokr_w1") and self._has_kronecker_factor("lokr_w2"):
            return self._lokr()
        if self.has("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"):
            return self._loha()
        if self.has("a1", "a2", "b1", "b2"):
            return self._glora()
        return None

    def rotation(self, shape: tuple[int, int], *, is_lycoris: bool) -> Rotation:
        """Return the module's OFT or BOFT, for a weight of this shape.

        Its alpha limits the rotation. ComfyUI's trainer saves the limit, and LyCORIS saves it divided by the rows.
        """
        blocks = self.take("oft_blocks")
        row_scale = self.take("rescale") if self.has("rescale") else None
        rows = shape[0]
        alpha = (self.numbers("alpha") or [0.0])[0]
        max_norm = alpha * rows if is_lycoris else alpha
        size = blocks.shape[-1]
        fits = len(blocks.shape) in (3, 4) and blocks.shape[-3] * size == rows and blocks.shape[-2] == size
        if fits and len(blocks.shape) == 4:
            stages = blocks.shape[0]
            fits = size % 2 == 0 and stages < 32 and rows % (size * 2 ** (stages - 1)) == 0
        if not fits or size > _MAX_ROTATION_BLOCK or (row_scale and row_scale.count != rows):
            raise self.misfit(str(list(shape)))
        return Rotation(blocks, row_scale, max_norm, shape)

    def magnitude(self, shape: tuple[int, int]) -> Stored | None:
        """Return DoRA's norms as a column, if they are the rows', or as a row."""
        if not self.has("magnitude"):
            return None
        magnitude = self.matrix("magnitude")
        if magnitude.shape in ((shape[0], 1), (1, shape[1])):
            return magnitude
        raise self.misfit(str(list(shape)))

    def _low_rank(self, up_role: str, down_role: str) -> LowRank:
        return self._checked(self.matrix(up_role), self.matrix(down_role))

    def _checked(self, up: Stored, down: Stored) -> LowRank:
        if up.shape[1] != down.shape[0]:
            raise self.misfit()
        return LowRank(up, down)

    def _lora(self) -> LowRank:
        if not self.has("mid"):
            return self._low_rank("up", "down")
        inner = self._low_rank("mid", "down")
        down = lazy.kept("F32", inner.shape, lambda: inner.whole(lambda tensor: tensor.load().double()))
        return self._checked(self.matrix("up"), down)

    def _has_kronecker_factor(self, role: str) -> bool:
        return self.has(role) or self.has(f"{role}_a", f"{role}_b")

    def _kronecker_factor(self, role: str) -> Dense | LowRank:
        if self.has(role):
            return Dense(self.matrix(role))
        return self._low_rank(f"{role}_a", f"{role}_b")

    def _lokr(self) -> tuple[Kronecker, int | None]:
        lokr = Kronecker(self._kronecker_factor("lokr_w1"), self._kronecker_factor("lokr_w2"))
        ranks = [factor.rank for factor in (lokr.inner, lokr.outer) if isinstance(factor, LowRank)]
        return lokr, next(iter(ranks), None)

    def _loha(self) -> tuple[Hadamard, int]:
        loha = Hadamard(self._low_rank("hada_w1_a", "hada_w1_b"), self._low_rank("hada_w2_a", "hada_w2_b"))
        if loha.first.shape != loha.second.shape:
            raise self.misfit()
        return loha, loha.first.rank

    def _glora(self) -> tuple[Generalized, int]:
        a1, a2, b1, b2 = (self.matrix(role) for role in ("a1", "a2", "b1", "b2"))
        if a1.shape[0] < a1.shape[1]:  # old LyCORIS numbered each pair the other way round
            glora = Generalized(self._checked(a2, a1), self._checked(b2, b1))
        else:
            glora = Generalized(self._checked(a1, a2), self._checked(b1, b2))
        inputs = glora.shape[1]
        if glora.on_input.shape != (inputs, inputs):
            raise self.misfit()
        return glora, glora.on_input.rank
