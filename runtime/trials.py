"""Builds, times and checks one kernel on seeded data, for the tuner. A board needs no more than this to serve."""

import functools
import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from texelc.runtime import devices, programs, textures
from texelc.runtime.plan import ImageSpec, Kernel
from texelc.runtime.sandbox import Sandbox

PERIOD = 100_003
"""Seeded data repeats after this many elements, a prime, so that no wrong stride lands on the right value."""
MAX_ROTATION = 96 << 20
"""Bytes of weights to cycle through. More than this no longer stay in any cache."""
SAMPLE_US, MIN_RUNS, MAX_RUNS = 4000, 4, 24
TOLERANCES = {"float16": 4e-3, "float32": 1e-4, "float64": 1e-10}
TIME_LIMIT = 60
"""Seconds for one step of one trial."""


@dataclass(frozen=True)
class Operand:
    dtype: str
    size: int
    image: ImageSpec | None = None
    is_weight: bool = False


@dataclass(frozen=True)
class Trial:
    kernel: Kernel
    groups: int
    items: int
    operands: tuple[Operand, ...]
    """The inputs, then the output."""
    scalars: tuple[int, ...]
    model_weights: int
    """The bytes of all weights of the model: that much passes through the caches between two uses of one."""


Weights = dict[int, np.ndarray]
"""Seeded values for some operands, packed for the trial's config."""


def seeded(dtype: str, count: int) -> np.ndarray:
    """Positive floats, so that roots and logarithms are finite, or integers that are 0 or 1."""
    values = np.random.default_rng(0).random(PERIOD)
    return np.resize((values + 0.01 if dtype in TOLERANCES else values < 0.7).astype(dtype), count)


@functools.cache
def _queue(device: str, driver: str) -> cl.CommandQueue:
    context = devices.select(find(device, driver)).context
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def find(device: str, driver: str) -> cl.Device | None:
    """The device that a target of this name and driver describes."""
    for candidate in devices.available():
        if (target := devices.describe(candidate)).name == device and target.driver == driver:
            return candidate
    return None


class Bench:
    """A device with seeded memory. Its methods run in a sandbox."""

    def __init__(self, device: str, driver: str) -> None:
        self.queue = _queue(device, driver)
        self._pools: dict[tuple[str, int], cl.Buffer] = {}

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
            image = textures.create(self.queue.context, operand.image)
            cl.enqueue_copy(
                self.queue, image, values, origin=(0, 0), region=(operand.image.width, operand.image.height)
            )
            return image
        if data is None:
            return self._pool(operand.dtype, role, operand.size)
        return cl.Buffer(self.queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    def _kernel(self, trial: Trial, memories: list[Any]) -> Callable[[], cl.Event]:
        with programs.deferred_invokers():
            kernel = cl.Kernel(programs.build(self.queue.context, self.queue.device, trial.kernel), trial.kernel.name)

        def launch() -> cl.Event:
            for number, argument in enumerate([*memories, *map(np.int32, trial.scalars)]):
                kernel.set_arg(number, argument)
            return cl.enqueue_nd_range_kernel(self.queue, kernel, (trial.groups * trial.items,), (trial.items,))

        return launch

    def build(self, trial: Trial) -> None:
        programs.build(self.queue.context, self.queue.device, trial.kernel)

    def time(self, trial: Trial, to_beat: float) -> float:
        """Microseconds. A trial that is far behind `to_beat` gets few runs."""
        *inputs, output = trial.operands
        memories = [*(self._memory(operand, role) for role, operand in enumerate(inputs)), self._memory(output, -1)]
        launch, times = self._kernel(trial, memories), []
        weights = [number for number, operand in enumerate(inputs) if operand.is_weight and operand.image is None]
        largest = max(weights, key=lambda number: inputs[number].size, default=None)
        runs, done = 2, 0
        while done < runs:
            events = []
            for _ in range(runs - done):
                if largest is not None:
                    memories[largest] = self._next_weight(inputs[largest], trial.model_weights)
                events.append((launch(), memories[:]))
            self.queue.finish()
            times += [(event.profile.end - event.profile.start) / 1000 for event, _ in events]
            done = runs
            if runs == 2 and min(times) < 1.5 * to_beat:
                runs += min(MAX_RUNS, max(MIN_RUNS, int(SAMPLE_US / max(times[1], 1))))
        return statistics.quantiles(times[1:], method="inclusive")[0] if len(times) > 2 else min(times)

    _cursor = 0

    def _next_weight(self, operand: Operand, model_weights: int) -> cl.Buffer:
        """Memory that is as far from the caches as it would be in the model. Its values do not affect the time."""
        span = max(operand.size, min(model_weights, MAX_ROTATION, self.queue.device.max_mem_alloc_size))
        start = self._cursor if self._cursor + operand.size <= span else 0
        self._cursor = -(-(start + operand.size) // 4096) * 4096
        return self._pool(operand.dtype, -2, span).get_sub_region(start, operand.size)

    def _result(self, trial: Trial, weights: Weights) -> np.ndarray:
        *inputs, output = trial.operands
        result = np.zeros(output.size // np.dtype(output.dtype).itemsize, output.dtype)
        memories = [self._memory(operand, role, weights.get(role)) for role, operand in enumerate(inputs)]
        memories.append(self._memory(output, -1, result))
        self._kernel(trial, memories)()
        region = {} if output.image is None else {"origin": (0, 0), "region": (output.image.width, output.image.height)}
        cl.enqueue_copy(self.queue, result, memories[-1], **region)
        return result

    def agree(self, trial: Trial, weights: Weights, reference: Trial, reference_weights: Weights) -> bool:
        """Whether two kernels for one dispatch give the same result."""
        actual, expected = self._result(trial, weights), self._result(reference, reference_weights)
        differs = np.flatnonzero(actual != expected)
        if not differs.size or actual.dtype.name not in TOLERANCES:
            return not differs.size
        scale = float(np.abs(np.nan_to_num(expected[:: 1 + expected.size // PERIOD], posinf=0, neginf=0)).max())
        tolerance = TOLERANCES[actual.dtype.name]
        pair = (values[differs].astype(np.promote_types(values.dtype, np.float32)) for values in (actual, expected))
        return bool(np.allclose(*pair, rtol=tolerance, atol=tolerance * scale, equal_nan=True))


_bench = functools.cache(Bench)


def on_bench(device: str, driver: str, method: str, *arguments: Any) -> Any:
    """Calls a method of this process's bench."""
    return getattr(_bench(device, driver), method)(*arguments)


_sandbox, _sandbox_lock = Sandbox(), threading.Lock()


def has_device(device: str, driver: str) -> bool:
    return find(device, driver) is not None


def in_sandbox(*arguments: Any) -> Any:
    """`on_bench` for a worker of a cluster: one call at a time, and the worker survives any kernel."""
    with _sandbox_lock:
        return _sandbox.call(TIME_LIMIT, on_bench, *arguments)
