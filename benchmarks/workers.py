"""Prepares cases in several processes at once, and then times them one at a time, on a quiet machine."""

import argparse
import math
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import checks

from texelc.runtime.build import build_processes

Case = TypeVar("Case", bound=Hashable)
Result = TypeVar("Result")
Prepare = Callable[[Case], Callable[[], Result]]
"""It does the slow work for a case, and returns the function that times it. It must be picklable."""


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


def _start(prepare: Prepare) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(theirs, prepare), daemon=True).start()
    return ours


def _prepare_all(
    cases: Sequence[Case], prepare: Prepare, idle: list[Connection], deadline: float
) -> dict[Case, Connection]:
    """Returns the worker that holds each case that could be prepared. A new worker replaces one that has ended."""
    waiting, holders = list(cases)[::-1], {}
    busy: dict[Any, Case] = {}
    while busy or waiting:
        if waiting and time.monotonic() > deadline:
            print(f"out of patience before {', '.join(map(str, waiting[::-1]))}", flush=True)
            waiting = []
        while waiting and idle:
            busy[worker := idle.pop()] = waiting.pop()
            try:
                worker.send(busy[worker])
            except OSError:
                waiting.append(busy.pop(worker))
                idle.append(_start(prepare))
        for worker in wait(list(busy)) if busy else ():
            case = busy.pop(worker)
            if _answer(worker):
                holders[case] = worker
            idle.append(worker)
    return holders


def results(
    cases: Sequence[Case], prepare: Prepare[Case, Result], workers: int, at_once: int, patience: float = math.inf
) -> Iterator[tuple[Case, Result | None]]:
    """Yields each case with its result, or with None if it failed. Up to `at_once` cases are held in memory.

    A case that no worker has begun after `patience` seconds fails too.
    """
    deadline, idle = time.monotonic() + patience, [_start(prepare) for _ in range(min(workers, len(cases)))]
    for first in range(0, len(cases), at_once):
        holders = _prepare_all(wave := cases[first : first + at_once], prepare, idle, deadline)
        for case in wave:
            yield case, _answer(holders[case], case) if case in holders else None


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, default=checks.HOST_THREADS, help="processes that prepare cases")
    parser.add_argument("--patience", type=float, default=math.inf, metavar="SECONDS", help="begins no case after that")
