"""Processes that share one run, and the Ulysses exchange that turns a share of the rows into a share of the heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from h3q.errors import H3QError

Value = TypeVar("Value")


@dataclass(frozen=True)
class ParallelGroup:
    """This process's place in torch.distributed's default group; by default it is alone, and needs no group."""

    rank: int = 0
    world_size: int = 1
    joined: bool = False

    @staticmethod
    def of_default_group() -> "ParallelGroup":
        if not (dist.is_available() and dist.is_initialized()):
            raise H3QError("a parallel run needs a process group. Call torch.distributed.init_process_group first.")
        return ParallelGroup(dist.get_rank(), dist.get_world_size(), True)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def partition(self, total: int, multiple: int = 1) -> list[slice]:
        """Each rank's, nearly equal, starting at multiples. Some may be empty."""
        units = -(-total // multiple)
        edges = (min(total, -(-units * rank // self.world_size) * multiple) for rank in range(self.world_size + 1))
        return [slice(*pair) for pair in pairwise(edges)]

    def fill_(self, whole: Tensor, shares: Sequence[slice]) -> Tensor:
        """Each rank has made its share of a contiguous tensor's first axis, and gets the others'."""
        for rank, share in enumerate(shares):
            if self.joined and whole[share].numel():
                dist.broadcast(whole[share].view(torch.uint8), rank)
        return whole

    def gathered(self, own: Tensor, shares: Sequence[slice]) -> Tensor:
        whole = own.new_empty((shares[-1].stop, *own.shape[1:]))
        whole[shares[self.rank]] = own
        return self.fill_(whole, shares)

    def all_gather_object(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.world_size
        if self.joined:
            dist.all_gather_object(values, value)
        return values

    def broadcast_from_main(self, make: Callable[[], Value]) -> Value:
        """Only rank 0 calls ``make``."""
        value: Any = self.all_gather_object(make() if self.is_main else None)[0]
        return value  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Shard:
    ranks: ParallelGroup
    rows: list[slice]  # each rank's

    @property
    def own(self) -> slice:
        return self.rows[self.ranks.rank]

    def attend_(
        self, out: Tensor, project: Callable[[slice], Tensor], attend: Callable[[Tensor], Tensor], group_size: int
    ) -> None:
        """Fill ``out``, which is ``[own rows, heads, head_dim]``. One group of heads travels while another computes.

        ``project`` gives some heads' Q, K and V for this rank's rows. ``attend`` is given its own heads' for all rows.
        """
        (_, heads, head_dim), rank = out.shape, self.ranks.rank
        owned, rows = self.ranks.partition(heads), list(map(_length, self.rows))
        most = max(map(_length, owned))
        # Four groups are alive at once, and it takes two rounds or more to overlap anything.
        size = max(1, min(group_size // 4, -(-most // 4)))
        rounds = [
            [slice(min(share.start + i, share.stop), min(share.start + i + size, share.stop)) for share in owned]
            for i in range(0, most, size)
        ]

        def send(groups: list[slice]) -> Callable[[], Tensor]:
            parts = [project(group).flatten() if _length(group) else out.new_empty(0) for group in groups]
            width = 3 * _length(groups[rank]) * head_dim
            return _exchange(torch.cat(parts), list(map(len, parts)), [count * width for count in rows])

        def send_back(groups: list[slice], qkv: Tensor) -> Callable[[], None]:
            own, sizes = _length(groups[rank]), [len(out) * _length(group) * head_dim for group in groups]
            result = attend(qkv.view(sum(rows), 3, own, head_dim)).flatten() if own else qkv
            arrived = _exchange(result, [count * own * head_dim for count in rows], sizes)

            def place() -> None:
                for group, part in zip(groups, arrived().split(sizes), strict=True):
                    out[:, group] = part.view(out[:, group].shape)

            return place

        arriving, leaving = [send(rounds[0])], list[Callable[[], None]]()
        for i, groups in enumerate(rounds, 1):
            arriving += map(send, rounds[i : i + 1])
            leaving.append(send_back(groups, arriving.pop(0)()))
            while len(leaving) > (i < len(rounds)):
                leaving.pop(0)()


def _length(part: slice) -> int:
    return int(part.stop - part.start)


def _exchange(sent: Tensor, sent_sizes: list[int], sizes: list[int]) -> Callable[[], Tensor]:
    """Start an all-to-all. The result waits for it."""
    received, size = sent.new_empty(sum(sizes)), sent.element_size()
    incoming, outgoing = ([size * count for count in counts] for counts in (sizes, sent_sizes))
    work: Any = dist.all_to_all_single(
        received.view(torch.uint8), sent.view(torch.uint8), incoming, outgoing, async_op=True
    )

    def wait() -> Tensor:
        work.wait()
        return received

    return wait
