"""Keeps the launches of a general plan up to date with the sizes. It sets only what has changed."""

import struct
from collections.abc import Mapping, Sequence

import pyopencl as cl

from texelc.runtime.execute.replay import Replay
from texelc.runtime.format.plan import Argument, Launch, Scalar, Table
from texelc.runtime.sizes.dim import Size, is_open
from texelc.runtime.sizes.formulas import evaluator

_FORMATS = {"int32": "i", "uint64": "Q"}


def _numbers(argument: Argument) -> tuple[Size, ...]:
    return (argument.value,) if isinstance(argument, Scalar) else argument.values if isinstance(argument, Table) else ()


def follows_sizes(argument: Argument) -> bool:
    """Returns whether an argument is passed by value, and holds a formula."""
    return is_open(*_numbers(argument))


class OpenLaunches:
    def __init__(self, launches: Sequence[Launch], replay: Replay) -> None:
        self._replay = replay
        places: dict[Argument, list[tuple[cl.Kernel, int]]] = {}
        grids: dict[tuple[Size, ...], list[int]] = {}
        for number, (launch, (kernel, _, _)) in enumerate(zip(launches, replay.calls, strict=True)):
            for index, argument in enumerate(launch.arguments):
                if follows_sizes(argument):
                    places.setdefault(argument, []).append((kernel, index))
            if is_open(*launch.global_size):
                grids.setdefault(launch.global_size, []).append(number)
        self._arguments = [(_packer(each), evaluator(_numbers(each)), where) for each, where in places.items()]
        self._grids = [(evaluator(grid), numbers) for grid, numbers in grids.items()]
        self._present: dict[object, tuple[int, ...]] = {}

    def update(self, sizes: Mapping[str, int]) -> None:
        """`sizes` holds the value of each symbol and each stretch."""
        for packer, evaluate, places in self._arguments:
            if (values := evaluate(sizes)) != self._present.get(evaluate):
                data = packer.pack(*values)
                self._replay.note_change()
                for kernel, index in places:
                    kernel._set_arg_buf(index, data)  # `set_arg` would first try other types, 70 times as slowly
                self._present[evaluate] = values
        for evaluate, numbers in self._grids:
            if (grid := evaluate(sizes)) != self._present.get(evaluate):
                self._replay.regrid(numbers, grid)
                self._present[evaluate] = grid


def _packer(argument: Argument) -> struct.Struct:
    return struct.Struct(_FORMATS[argument.dtype] if isinstance(argument, Scalar) else f"{len(_numbers(argument))}q")
