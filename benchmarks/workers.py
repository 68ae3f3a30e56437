"""Prepares cases in several processes at once, and times each as it gets ready, while the others are paused."""

import argparse
import contextlib
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import checks

from texelc.runtime.build import build_processes

Case = TypeVar("Case", bound=Hashable)
Result = TypeVar("Result")
Prepare = Callable[[Case], Callable[[], Result]]
"""It does the slow work for a case, and returns the function that times it. It must be picklable."""
DRAIN_SECONDS = 0.03
"""A GPU gets so long to finish what the paused processes have enqueued."""


def _serve(parent: Connection, prepare: Prepare) -> None:
    """Prepares each case when it is first sent, and times it when it is sent again."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    build_processes.MAX_CHILDREN = 0  # The other workers keep the cores busy.
    ready: dict[Hashable, Callable[[], Any]] = {}
    while case := _answer(parent):
        try:
            parent.send(ready.pop(case)() if case in ready else bool(ready.setdefault(case, prepare(case))))
        except Exception:
            traceback.print_exc()
            parent.send(None)


def _answer(worker: Connection, case: Hashable = None) -> Any:
    """Returns None if the other process has failed or ended."""
    try:
        if case:
            worker.send(case)
        return worker.recv()
    except (EOFError, OSError):
        return None


def _start(prepare: Prepare) -> tuple[Connection, int]:
    """Returns the connection to a new worker, and the number of its process."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=_serve, args=(theirs, prepare), daemon=True)).start()
    return ours, process.pid or 0


def _signal(processes: Iterable[int], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


@contextlib.contextmanager
def _paused(processes: Sequence[int]) -> Iterator[None]:
    try:
        _signal(processes, signal.SIGSTOP)
        time.sleep(DRAIN_SECONDS)
        yield
    finally:
        _signal(processes, signal.SIGCONT)


def results(
    cases: Sequence[Case], prepare: Prepare[Case, Result], workers: int, patience: float = math.inf
) -> Iterator[tuple[Case, Result | None]]:
    """Yields each case with its result as it comes, or with None if it failed.

    A failure may spoil a process, so a new one takes its place. No case is begun after `patience` seconds.
    """
    deadline, waiting = time.monotonic() + patience, list(cases)[::-1]
    busy: dict[Any, tuple[Case, int]] = {}

    def hand_out(worker: Connection, process: int) -> None:
        busy[worker] = waiting.pop(), process
        worker.send(busy[worker][0])

    while waiting and len(busy) < workers:
        hand_out(*_start(prepare))
    while busy:
        (case, process), result = busy.pop(worker := wait(list(busy))[0]), None
        if _answer(worker):
            with _paused([other for _, other in busy.values()]):
                result = _answer(worker, case)
        if result is None:
            _signal([process], signal.SIGKILL)
        if waiting and time.monotonic() < deadline:
            hand_out(*(_start(prepare) if result is None else (worker, process)))
        yield case, result
    if waiting:
        print(f"out of patience before {', '.join(map(str, waiting[::-1]))}", flush=True)
    yield from ((case, None) for case in waiting[::-1])


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, default=checks.HOST_THREADS, help="processes that prepare cases")
    parser.add_argument("--patience", type=float, default=math.inf, metavar="SECONDS", help="begins no case after that")
