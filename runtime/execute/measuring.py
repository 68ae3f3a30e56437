"""Replaces the estimates in a device's target with measurements, and checks that the device computes rightly."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyopencl as cl

from texelc.runtime.build import programs
from texelc.runtime.build.trials import Operand
from texelc.runtime.common.errors import DeviceError
from texelc.runtime.execute import probes
from texelc.runtime.execute.replay import Call, Replay
from texelc.runtime.format.plan import ImageSpec, Kernel
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import description, failures, images

LONG_ENOUGH = 0.03
"""A timing takes at least so many seconds, so that the wait for its end counts for little."""
ROUNDS = 5
_MOST_LAUNCHES = 1 << 12


@dataclass(frozen=True)
class Measured:
    target: Target
    checks: dict[str, bool]
    """This tells for each thing that was checked whether the device got it right."""


class _Prober:
    def __init__(self, queue: cl.CommandQueue, target: Target) -> None:
        self._queue, self._target = queue, target
        self._items = probes.group_for(target)
        self._numbers = np.random.default_rng(0).random((16, 1024), np.float32)

    def _buffer(self, data: np.ndarray) -> cl.Buffer:
        return cl.Buffer(self._queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    def _image(self, rows: np.ndarray) -> cl.Image:
        return images.create(self._queue.context, ImageSpec(rows.shape[1] // 4, len(rows), rows.dtype.name), rows)

    def _call(self, kernel: Kernel, count: int, *arguments: Any) -> Call:
        instance = cl.Kernel(programs.build(self._queue.context, self._queue.device, kernel), kernel.name)
        instance.set_args(*arguments)
        return instance, (count,), (math.gcd(count, self._items),)

    def _seconds(self, call: Call) -> float:
        """Returns the least time of one launch, among many that are enqueued as a model's are."""

        def timed(launches: int) -> float:
            replay, start = Replay(self._queue, [call] * launches), time.perf_counter()
            replay()
            self._queue.finish()
            return time.perf_counter() - start

        launches = 1
        timed(launches)  # some drivers finish building at the first launch
        while launches < _MOST_LAUNCHES and timed(launches) < LONG_ENOUGH:
            launches *= 4
        return min(timed(launches) for _ in range(ROUNDS)) / launches

    def _gives(self, expected: np.ndarray, tolerance: float, kernel: Kernel, count: int, *inputs: Any) -> bool:
        actual = np.full_like(expected, np.nan)
        output = self._buffer(actual)
        cl.enqueue_nd_range_kernel(self._queue, *self._call(kernel, count, *inputs, output))
        cl.enqueue_copy(self._queue, actual, output)
        return bool(np.allclose(actual, expected, rtol=tolerance, atol=0))

    def _operand(self, operand: Operand) -> cl.MemoryObject:
        data = np.zeros(operand.size // 4, "f") if operand.is_result else np.resize(self._numbers, operand.size // 4)
        return self._buffer(data) if operand.image is None else self._image(data.reshape(operand.image.height, -1))

    def measured(self, target: Target, *names: str) -> Target:
        """Returns a target with the rates of the probes of these names, or else of all."""
        rates = {}
        for name, (trial, work) in probes.timed(target, self._queue.device.global_mem_size).items():
            if name in (names or [name]):
                arguments = [*map(self._operand, trial.operands), *map(np.int32, trial.scalars)]
                rates[name] = work / self._seconds(self._call(trial.kernel, trial.groups * trial.items, *arguments))
        return probes.with_rates(target, rates)

    def multiplies(self, in_images: bool = False) -> bool:
        a, b = self._numbers.reshape(4, 64, 64)[:2]
        operands = map(self._image if in_images else self._buffer, (a, b))
        return self._gives(a @ b, 1e-5, probes.product(64, 4, in_images), a.size // 16, *operands)

    def shares_local_memory(self) -> bool:
        x = self._numbers.reshape(-1, self._items)
        return self._gives(x[:, ::-1].copy(), 0, probes.REVERSE, x.size, self._buffer(x))

    def stores_halves(self) -> bool:
        x = self._numbers + 1
        return self._gives(x.astype(np.float16), 0, probes.ROUND, x.size // 4, self._buffer(x))

    def multiplies_halves(self) -> bool:
        x = (self._numbers + 1).astype(np.float16).astype(np.float32)
        return self._gives(x * x + x, 2e-3, probes.HALVES, x.size // 4, self._buffer(x.astype(np.float16)))

    def _shifts(self, image: cl.Image, rows: np.ndarray) -> bool:
        return self._gives(np.pad(rows[:-1], ((1, 0), (0, 0))), 0, probes.SHIFT, rows.size // 4, image)

    def reads_images(self) -> bool:
        halves = (self._numbers + 1).astype(np.float16)
        return self.multiplies(in_images=True) and self._shifts(self._image(halves), halves.astype(np.float32))

    def lays_images_over_buffers(self) -> bool:
        rows = np.resize(self._numbers, (16, 4 * math.lcm(256, self._target.image_pitch_alignment)))
        memory = self._buffer(rows)
        return self._shifts(
            images.create_over(memory, ImageSpec(256, len(rows), "float32"), rows[0].nbytes), rows[:, :1024]
        )


def _passes(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except (cl.Error, DeviceError):
        return False


def _without(target: Target, feature: str) -> Target:
    return replace(target, features=tuple(each for each in target.features if each != feature))


def bandwidth_gbs(queue: cl.CommandQueue) -> float:
    """Returns the rate at which a copy on the device reads and writes."""
    with failures.driver_errors():
        target = description.describe(queue.device)
        return _Prober(queue, target).measured(target, "bytes").bandwidth_gbs


def measure(queue: cl.CommandQueue) -> Measured:
    """Measures the queue's device in a few seconds. An optional ability that fails its check is left out."""
    target = description.describe(queue.device)
    prober = _Prober(queue, target)
    with failures.driver_errors():
        checks = {
            "products": prober.multiplies(),
            "local memory": prober.shares_local_memory(),
            "half storage": prober.stores_halves(),
        }
        if wrong := [name for name, is_right in checks.items() if not is_right]:
            raise DeviceError(f'"{target.name}" gives wrong results in the check of {wrong[0]}: try another driver')
        if target.max_image_width and not checks.setdefault("images", _passes(prober.reads_images)):
            target = replace(_without(target, "image_from_buffer"), max_image_width=0, max_image_height=0)
        for feature, check in (
            ("fp16", prober.multiplies_halves),
            ("image_from_buffer", prober.lays_images_over_buffers),
        ):
            if target.has(feature) and not checks.setdefault(feature, _passes(check)):
                target = _without(target, feature)
        return Measured(prober.measured(target), checks)
