"""Tiles that a work-group copies from global to local memory, one step of a sum ahead of their use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from texelc.compiler.builder.control import clamp, fold, when
from texelc.compiler.builder.index import Index, as_index, lane, within
from texelc.compiler.builder.values import Val
from texelc.compiler.kernels.kernel import Kernel
from texelc.compiler.kernels.scratch import Array


@dataclass(frozen=True)
class Tile:
    """`outer` by `inner` elements. Neighbouring work-items copy neighbouring vectors of `lanes` along `inner`."""

    outer: int
    inner: int
    lanes: int
    load: Callable[[Index, Index, Index], Val]
    """The elements of a step, at an outer and an inner position."""
    offset: Callable[[Index, Index], Index]
    """Where they go in one buffer of local memory."""

    def shares(self, item: Index) -> list[tuple[Index, Index, list[Index]]]:
        """The positions that a work-item copies, each with the bounds under which it does."""
        count, per_row = self.outer * self.inner // self.lanes, self.inner // self.lanes
        numbers = [item + start for start in range(0, count, item.high + 1)]
        places = [(clamp(number, 0, count - 1), within([number], [count])) for number in numbers]
        return [(at // per_row, at % per_row * self.lanes + lane(self.lanes), bounds) for at, bounds in places]


def pipelined(
    kernel: Kernel,
    item: Index,
    tiles: Sequence[Tile],
    shared: Array,
    buffers: tuple[int, int],
    steps: int,
    totals: list[Val],
    compute: Callable[[Index, list[Val]], list[Val]],
) -> list[Val]:
    """Runs `compute(start, totals)` on each step's tiles, which lie at `start` in `shared`.

    `buffers` are their number, 1 or 2, and size. The next step's loads are in flight while this one computes.
    """
    count, size = buffers
    shares = [(tile, *share) for tile in tiles for share in tile.shares(item)]

    def fetch(step: Index) -> list[Val]:
        return [tile.load(step, outer, inner) for tile, outer, inner, _ in shares]

    def put(step: Index, values: list[Val]) -> None:
        for (tile, outer, inner, bounds), value in zip(shares, values, strict=True):
            with when(bounds):
                shared[step % count * size + tile.offset(outer, inner)] = value
        kernel.barrier()

    def turn(step: Index, carried: list[Val]) -> list[Val]:
        values = fetch(step + 1)
        carried = compute(step % count * size, carried)
        if count == 1:
            kernel.barrier()
        put(step + 1, values)
        return carried

    put(Index(), fetch(Index()))
    return compute(as_index((steps - 1) % count * size), fold(steps - 1, totals, turn, unroll=1))
