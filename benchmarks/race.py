"""Times contenders side by side and checks their outputs. One that fails costs only its own result."""

import argparse
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np
import pyopencl as cl

from texelc.runtime.common.errors import Error
from texelc.runtime.model import Model
from texelc.runtime.opencl import devices

Key = TypeVar("Key", bound=Hashable)
ROUNDS = 5


@dataclass(frozen=True)
class Contender:
    run: Callable[[], object]
    """Does the work and waits for it: the call that is timed."""
    outputs: Callable[[], list[np.ndarray]]
    """Does the work once more and brings its results to the host."""
    details: dict[str, Any] = field(default_factory=dict)
    model: Model | None = None
    """This is texelc's model, if it is the contender."""


@dataclass
class Result:
    milliseconds: float | None = None
    error: float | None = None
    failure: str | None = None
    setup_seconds: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    def over(self, peer: "Result") -> float | None:
        """Our time over the peer's, if both ran and were right."""
        if self.failure or peer.failure or not self.milliseconds or not peer.milliseconds:
            return None
        return self.milliseconds / peer.milliseconds


class WrongOutput(Exception):
    """A contender's output is outside its tolerance."""


class Field(Generic[Key]):
    """The entries of a race, prepared and run once."""

    def __init__(self, entries: Mapping[Key, Callable[[], Contender]]) -> None:
        self._results = {key: Result() for key in entries}
        self.contenders: dict[Key, Contender] = {}
        for key, prepare in entries.items():
            with _recording_failure(result := self._results[key]):
                start = time.perf_counter()
                self.contenders[key] = contender = prepare()
                contender.run()
                result.setup_seconds, result.details = time.perf_counter() - start, contender.details

    def _standing(self) -> list[Key]:
        return [key for key, result in self._results.items() if not result.failure]

    def race(
        self, error: Callable[[list[np.ndarray]], float], tolerance: Callable[[Key], float], seconds: float
    ) -> dict[Key, Result]:
        """Gives each entry its median wall-clock time over `seconds` of calls.

        Entries take turns in short rounds, so that a noisy spell hits them all. Outputs are checked last, which
        also catches state that repeated runs corrupt.
        """
        samples: dict[Key, list[float]] = {key: [] for key in self._results}
        for _ in range(ROUNDS):
            for key in self._standing():
                with _recording_failure(self._results[key]):
                    samples[key] += _turn(self.contenders[key].run, seconds / ROUNDS)
        for key in self._standing():
            with _recording_failure(result := self._results[key]):
                result.milliseconds = 1e3 * statistics.median(samples[key])
                result.error = found = error(self.contenders[key].outputs())
                if not found <= tolerance(key):
                    raise WrongOutput(f"off by {found:.1e}, more than {tolerance(key):.0e}")
        return self._results


def race(
    entries: Mapping[Key, Callable[[], Contender]],
    error: Callable[[list[np.ndarray]], float],
    tolerance: Callable[[Key], float],
    seconds: float,
) -> dict[Key, Result]:
    """Prepares the entries and races them at once."""
    return Field(entries).race(error, tolerance, seconds)


def pin_to_one_core() -> None:
    """Call it before a driver starts, which then sees one core. The processes that this one starts are pinned too."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def cpu_seconds(work: Callable[[], object]) -> float:
    """The processor time of all threads in one call. Unlike the time on the clock, it leaves out other programs."""
    start = time.process_time()
    work()
    return time.process_time() - start


def in_turns(measures: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Returns the least of each of some measurements, which take turns."""
    return [min(each) for each in zip(*([measure() for measure in measures] for _ in range(rounds)), strict=True)]


def argument_parser(description: str) -> argparse.ArgumentParser:
    """A parser with the flags that all benchmarks share."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="index or part of a name, as `texelc devices` lists them")
    parser.add_argument("--seconds", type=float, help="of timing each (default: 0.3 on a GPU, 2 on a CPU)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    return parser


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parses the command line, with `device` resolved to an OpenCL device."""
    arguments = parser.parse_args()
    arguments.device = devices.select(arguments.device).device
    if arguments.seconds is None:
        arguments.seconds = 2.0 if is_cpu(arguments.device) else 0.3
    return arguments


def exit_with(main: Callable[[], int]) -> NoReturn:
    """Runs a benchmark as a program. An error of texelc's is one line, and the status 1."""
    try:
        sys.exit(main())
    except Error as failure:
        sys.exit(f"error: {failure}")


def is_cpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU)


def describe(device: cl.Device) -> str:
    driver = f"{device.platform.name} {device.driver_version}"
    return f"{device.name.strip()}, {device.max_compute_units} compute units ({driver})"


def save(file: Path | None, device: cl.Device, **report: Any) -> None:
    if file:
        file.write_text(json.dumps({"device": describe(device), **report}, indent=1, default=str) + "\n")


@contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        summary = str(failure).strip().partition("\n")[0]
        result.failure = f"{type(failure).__name__}: {summary}"
        if not isinstance(failure, WrongOutput):
            traceback.print_exc(limit=-4)


def _turn(run: Callable[[], object], seconds: float) -> list[float]:
    _wait_until_idle()
    run()  # Wakes this contender's threads and refills the caches.
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while not samples or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return samples


def _wait_until_idle(window: float = 0.01, patience: float = 0.5) -> None:
    """Waits out the thread pools that spin after their work, as onnxruntime's, BLAS's and OpenMP's do.

    Forbidding them to spin would slow their owners, and letting them would slow whoever comes next.
    """
    for _ in range(round(patience / window)):
        busy = time.process_time()
        time.sleep(window)
        if time.process_time() - busy < window / 4:
            return
