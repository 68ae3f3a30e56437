"""Builds, times and checks one kernel on seeded data, for the tuner. A board needs no more than this to serve."""

import functools
import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from texelc.runtime.build import programs
from texelc.runtime.common.sandbox import Sandbox
from texelc.runtime.format.plan import ImageSpec, Kernel
from texelc.runtime.opencl import description, devices, images, invokers
from texelc.runtime.opencl.buffers import allocate

PERIOD = 100_003
"""Seeded data repeats after this many elements, a prime, so that no wrong stride lands on the right value."""
MAX_ROTATION = 96 << 20
"""Bytes of weights to cycle through. More than this no longer stay in any cache."""
ROUNDS, RUNS = 3, 3
HOPELESS = 1.25
"""A trial that is this far behind in its first round gets no other."""
SPINS_PER_LAUNCH = 25_000
_SPIN = Kernel(
    "spin", "kernel void spin(global float* x, int n) { float y = *x; while (n--) y = y * y - 0.5f; *x = y; }"
)
TOLERANCES = {"float16": 4e-3, "float32": 1e-4, "float64": 1e-10}
TIME_LIMIT = 60
"""Seconds for one step of one trial."""


@dataclass(frozen=True)
class Operand:
    dtype: str
    size: int
    image: ImageSpec | None = None
    is_weight: bool = False
    is_result: bool = False


@dataclass(frozen=True)
class Trial:
    kernel: Kernel
    groups: int
    items: int
    operands: tuple[Operand, ...]
    """The inputs, then the results."""
    scalars: tuple[int, ...]
    takes_offsets: bool
    """Whether the byte offset into each buffer follows the other arguments."""
    model_weights: int
    """The bytes of all weights of the model: that much passes through the caches between two uses of one."""
    status_words: int = 0
    """If it has any, a status buffer and the first word in it follow the scalars."""


Weights = dict[int, np.ndarray]
"""Seeded values for some operands, packed for the trial's config."""


def seeded(dtype: str, count: int) -> np.ndarray:
    """Positive floats, so that roots and logarithms are finite, or integers that are 0 or 1.

    The floats are coarse, so that the order of a sum cannot change which integer it rounds to.
    """
    values = np.random.default_rng(0).random(PERIOD)
    return np.resize((np.ceil(values * 64) / 64 if dtype in TOLERANCES else values < 0.7).astype(dtype), count)


@functools.cache
def _queue(device: str, driver: str) -> cl.CommandQueue:
    context = devices.select(description.described_by(device, driver)).context
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    differs = np.flatnonzero(actual != expected)
    if not differs.size or actual.dtype.name not in TOLERANCES:
        return not differs.size
    scale = float(np.abs(np.nan_to_num(expected[:: 1 + expected.size // PERIOD], posinf=0, neginf=0)).max())
    tolerance = TOLERANCES[actual.dtype.name]
    actual, expected = (values[differs].astype(np.result_type(values, np.float32)) for values in (actual, expected))
    return bool(np.allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True))


class Bench:
    """A device with seeded memory. Its methods run in a sandbox."""

    def __init__(self, device: str, driver: str) -> None:
        self.queue = _queue(device, driver)
        self._pools: dict[tuple[str, int], cl.Buffer] = {}
        self._cursor = 0

    def _pool(self, dtype: str, role: int, size: int) -> cl.Buffer:
        """Seeded memory of at least `size` bytes."""
        if (dtype, role) not in self._pools or self._pools[dtype, role].size < size:
            data = np.roll(seeded(dtype, PERIOD), 1009 * role)
            pool = self._pools[dtype, role] = cl.Buffer(self.queue.context, 0, max(size, data.nbytes))
            cl.enqueue_copy(self.queue, pool, data)
            filled = data.nbytes
            while filled < pool.size:
                count = min(filled, pool.size - filled)
                cl.enqueue_copy(self.queue, pool, pool, byte_count=count, dst_offset=filled)
                filled += count
        return self._pools[dtype, role]

    def _memory(self, operand: Operand, role: int, data: np.ndarray | None = None) -> cl.MemoryObject:
        if operand.image is not None:
            values = seeded(operand.dtype, operand.size // np.dtype(operand.dtype).itemsize) if data is None else data
            image = images.create(self.queue.context, operand.image)
            cl.enqueue_copy(
                self.queue, image, values, origin=(0, 0), region=(operand.image.width, operand.image.height)
            )
            return image
        if data is None:
            return self._pool(operand.dtype, role, operand.size)
        return cl.Buffer(self.queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    def _kernel(self, trial: Trial, memories: list[Any]) -> Callable[[dict[int, int]], cl.Event]:
        with invokers.deferred_invokers():
            kernel = cl.Kernel(programs.build(self.queue.context, self.queue.device, trial.kernel), trial.kernel.name)
        status = allocate(self.queue.context, 4 * trial.status_words)

        def launch(offsets: dict[int, int]) -> cl.Event:
            arguments = [*memories, *map(np.int32, trial.scalars)]
            starts = (np.uint64(offsets.get(n, 0)) for n, operand in enumerate(trial.operands) if operand.image is None)
            arguments += [status, np.int32(0)] if status else []
            if trial.takes_offsets:
                arguments += [*starts, *[np.uint64(0)] * bool(status)]
            else:
                for number, offset in offsets.items():
                    arguments[number] = memories[number].get_sub_region(offset, trial.operands[number].size)
            for number, argument in enumerate(arguments):
                kernel.set_arg(number, argument)
            return cl.enqueue_nd_range_kernel(self.queue, kernel, (trial.groups * trial.items,), (trial.items,))

        return launch

    def build(self, trial: Trial) -> None:
        programs.build(self.queue.context, self.queue.device, trial.kernel)

    def _sampler(self, trial: Trial) -> Callable[[int], list[float]]:
        """Gives the microseconds of some runs."""
        operands = trial.operands
        memories = [self._memory(each, -4 - role if each.is_result else role) for role, each in enumerate(operands)]
        weights = [number for number, operand in enumerate(operands) if operand.is_weight and operand.image is None]
        rotated = sorted(weights, key=lambda number: operands[number].size)[-1:]
        span = min(trial.model_weights, MAX_ROTATION, self.queue.device.max_mem_alloc_size)
        for number in rotated:
            memories[number] = self._pool(operands[number].dtype, -2, max(span, operands[number].size))
        launch = self._kernel(trial, memories)

        def sample(runs: int) -> list[float]:
            self._keep_busy(runs)
            events = [launch({n: self._next_offset(operands[n].size, span) for n in rotated}) for _ in range(runs)]
            self.queue.finish()
            return [(event.profile.end - event.profile.start) / 1000 for event in events]

        return sample

    def time(self, trial: Trial) -> float:
        """Microseconds."""
        return min(self._sampler(trial)(ROUNDS * RUNS))

    def race(self, trial: Trial, rival: Trial) -> float:
        """The trial's time over its rival's. They take turns, since a device's speed drifts."""
        own, other = self._sampler(trial), self._sampler(rival)
        ratios: list[float] = []
        while len(ratios) < ROUNDS and min(ratios, default=0) < HOPELESS:
            ratios.append(min(own(RUNS)) / max(min(other(RUNS)), 1e-3))
        return statistics.median(ratios)

    def _keep_busy(self, launches: int) -> None:
        """Lets launches queue up on a GPU. One that starts on an idle device is timed microseconds longer."""
        if self.queue.device.type & cl.device_type.GPU:
            with invokers.deferred_invokers():
                kernel = cl.Kernel(programs.build(self.queue.context, self.queue.device, _SPIN), _SPIN.name)
            kernel.set_arg(0, self._pool("float32", -3, 4))
            kernel.set_arg(1, np.int32(launches * SPINS_PER_LAUNCH))
            cl.enqueue_nd_range_kernel(self.queue, kernel, (1,), (1,))

    def _next_offset(self, size: int, span: int) -> int:
        """Of weights as far from the caches as they would be in the model. Their values do not affect the time."""
        start = self._cursor if self._cursor + size <= span else 0
        self._cursor = -(-(start + size) // 4096) * 4096
        return start

    def _results(self, trial: Trial, weights: Weights) -> list[np.ndarray]:
        results = {
            number: np.zeros(each.size // np.dtype(each.dtype).itemsize, each.dtype)
            for number, each in enumerate(trial.operands)
            if each.is_result
        }
        contents = weights | results
        memories = [self._memory(operand, role, contents.get(role)) for role, operand in enumerate(trial.operands)]
        self._kernel(trial, memories)({})
        for number, result in results.items():
            image = trial.operands[number].image
            region = {} if image is None else {"origin": (0, 0), "region": (image.width, image.height)}
            cl.enqueue_copy(self.queue, result, memories[number], **region)
        return list(results.values())

    def agree(self, trial: Trial, weights: Weights, reference: Trial, reference_weights: Weights) -> bool:
        """Tells whether two kernels for one dispatch give the same results."""
        return all(map(_is_close, self._results(trial, weights), self._results(reference, reference_weights)))


_bench = functools.cache(Bench)


def on_bench(device: str, driver: str, method: str, *arguments: Any) -> Any:
    """Calls a method of this process's bench."""
    return getattr(_bench(device, driver), method)(*arguments)


_sandbox, _sandbox_lock = Sandbox(), threading.Lock()


def has_device(device: str, driver: str) -> bool:
    return description.described_by(device, driver) is not None


def in_sandbox(*arguments: Any) -> Any:
    """`on_bench` for a worker of a cluster: one call at a time, and the worker survives any kernel."""
    with _sandbox_lock:
        return _sandbox.call(TIME_LIMIT, on_bench, *arguments)
