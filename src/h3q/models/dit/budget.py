"""The attention chunk budget: how many heads, and how many of the MLP's rows, are worked on at once."""

import math
from numbers import Real

from h3q.arithmetic import FP32_BYTES, GIB
from h3q.errors import H3QError


def check_budget(budget: float) -> float:
    """Return a budget as a float, or refuse it."""
    if not isinstance(budget, Real) or not 0 <= float(budget) < math.inf:
        raise H3QError(f"the attention chunk budget is {budget!r}. Give a finite number of GiB, or 0 for no chunks.")
    return float(budget)


def heads_per_group(budget: float, heads: int, head_dim: int, tokens: int, batch: int = 1) -> int:
    """Return how many heads' queries fit ``budget`` GiB in FP32, from 1 to ``heads``. A budget of 0 takes them all."""
    if heads < 1 or min(head_dim, tokens, batch) < 0:
        raise H3QError(f"can't group {heads} heads of {head_dim} over {batch} x {tokens} tokens. Give positive sizes.")
    return max(1, _count_fitting(budget, head_dim * tokens * batch * FP32_BYTES, heads))


def rows_per_chunk(budget: float, rows: int, row_bytes: int, multiple: int) -> int:
    """Return how many rows fit ``budget`` GiB: all, or a multiple of ``multiple`` and at least that many."""
    fitting = _count_fitting(budget, row_bytes, rows)
    if fitting < rows:
        fitting -= fitting % multiple
    return max(multiple, fitting)


def _count_fitting(budget: float, item_bytes: int, items: int) -> int:
    budget_bytes = check_budget(budget) * GIB
    if budget_bytes == 0 or budget_bytes >= item_bytes * items:
        return items
    return int(budget_bytes // item_bytes)
