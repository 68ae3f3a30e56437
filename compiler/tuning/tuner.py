"""Spends a budget of time on the searches of a model's kernels, most of it where the model spends its own."""

import json
import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from texelc.compiler.tuning.benches import ClusterBench, LocalBench
from texelc.compiler.tuning.records import Record, Records
from texelc.compiler.tuning.search import Search
from texelc.compiler.tuning.tasks import Candidate, Fields, Task
from texelc.dialects.context import mlir_context
from texelc.runtime.common.errors import DeviceError
from texelc.runtime.common.files import PathLike
from texelc.runtime.common.progress import Progress
from texelc.runtime.common.sandbox import CallFailed, Sandbox
from texelc.runtime.format.target import Target

MAX_BUILDERS = 16
NOISE = 0.98
"""A candidate must beat the best by this factor, twice."""
SIMILAR = 3.0
"""The distance within which a problem's winner is worth a try on another."""

_log = logging.getLogger("texelc.tuning")


@dataclass(frozen=True)
class Tuned:
    """What a run of the tuner did. Times are sums over one run's launches; a tuned one is the default's, scaled."""

    problems: int
    trials: int
    failures: int
    default_us: float
    tuned_us: float


class _Run:
    """The state that the threads share. The lock of the MLIR context guards it."""

    def __init__(self, bench: LocalBench | ClusterBench, searches: list[Search], deadline: float) -> None:
        self.bench, self.searches, self.deadline = bench, searches, deadline
        self.unmeasured = searches[::-1]
        self.defaults: dict[Search, tuple[Candidate, float]] = {}
        self.leaders: dict[Search, tuple[Candidate, float]] = {}
        self.failures: list[str] = []
        self.busy = 0

    def _next(self) -> tuple[Search, Fields] | None:
        with mlir_context():
            if self.unmeasured:
                search = self.unmeasured.pop()
                return search, search.default
            for search in sorted(self.searches, key=lambda search: -search.urgency):
                if search.urgency and (fields := search.propose()):
                    return search, fields
        return None

    def work(self, sandbox: Sandbox) -> None:
        while time.monotonic() < self.deadline:
            with mlir_context():
                chosen = self._next()
                if chosen is None and not self.busy:
                    return
                self.busy += chosen is not None
            if chosen is None:
                time.sleep(0.05)
                continue
            try:
                self._try(sandbox, *chosen)
            except CallFailed as failure:
                if time.monotonic() < self.deadline:
                    _log.info("%s failed with %s: %s", chosen[0].task.problem, chosen[1], failure)
                    self.failures.append(str(failure))
                sandbox.close()  # a driver that has faulted may fail everything after
            finally:
                with mlir_context():
                    self.busy -= 1

    def _try(self, sandbox: Sandbox, search: Search, fields: Fields) -> None:
        candidate = self.bench.prepare(sandbox, search.task, fields)
        if is_default := search not in self.defaults:
            microseconds, wins = self.bench.time(sandbox, candidate), True
            self.defaults[search] = candidate, microseconds
        else:
            leader, to_beat = self.leaders[search]
            ratio = self.bench.race(sandbox, candidate, leader)
            ratio = max(ratio, self.bench.race(sandbox, candidate, leader)) if ratio < NOISE else ratio
            microseconds, wins = ratio * to_beat, ratio < NOISE
            if wins and not self.bench.agree(sandbox, candidate, self.defaults[search][0]):
                raise CallFailed("its result differs from the default's")
        _log.debug("%s", json.dumps({**asdict(search.task.problem), "config": fields, "microseconds": microseconds}))
        with mlir_context():
            search.times.append((microseconds, fields))
            if wins and microseconds < search.best[0]:
                search.best, self.leaders[search] = (microseconds, fields), (candidate, microseconds)
                for other in [] if is_default else self.searches:
                    if other is not search and other.task.problem.distance(search.task.problem) <= SIMILAR:
                        other.suggest(fields)


class Tuner:
    """Keeps its builder processes from one model to the next."""

    def __init__(self, target: Target, scheduler: str | None = None) -> None:
        self._target = target
        self._bench = LocalBench(target) if scheduler is None else ClusterBench(target, scheduler)
        remote = len(self._bench.workers) if isinstance(self._bench, ClusterBench) else 0
        self._sandboxes = [Sandbox() for _ in range(max(remote, min(os.cpu_count() or 1, MAX_BUILDERS)))]

    def tune(self, tasks: Sequence[Task], path: PathLike, seconds: float, progress: Progress | None = None) -> Tuned:
        """Adds what it finds to the records at `path`, also when it is interrupted."""
        started = time.monotonic()
        known = self._save([], path)
        with mlir_context():
            searches = [Search(t, [r.config for _, r in known.nearest(t.problem, self._target)]) for t in tasks]
        run = _Run(self._bench, searches, started + seconds)
        threads = [threading.Thread(target=run.work, args=(box,), daemon=True) for box in self._sandboxes]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    if progress:
                        progress(
                            "tuning", min(int(time.monotonic() - started), math.ceil(seconds) - 1), math.ceil(seconds)
                        )
                    thread.join(0.25)
        finally:
            run.deadline = 0
            with mlir_context():
                timed = [search for search in searches if search.times]
                self._save(timed, path)
        if progress:
            progress("tuning", 1, 1)
        if run.failures and not timed:
            raise DeviceError(f"no kernel could be timed: {run.failures[0]}")
        return Tuned(
            len(timed),
            sum(len(search.times) for search in timed),
            len(run.failures),
            sum(search.task.launches * run.defaults[search][1] for search in timed),
            sum(search.task.launches * search.best[0] for search in timed),
        )

    def _save(self, searches: Sequence[Search], path: PathLike) -> Records:
        """A known record gives way only once it has been timed again, or beaten."""
        records = Records.read(path) if Path(path).exists() else Records()
        for search in searches:
            microseconds, fields = search.best
            record = Record(self._target.name, self._target.driver, search.task.problem, fields, round(microseconds, 2))
            records.add(record, retimed=[fields for _, fields in search.times])
        records.write(path)
        return records

    def close(self) -> None:
        for sandbox in self._sandboxes:
            sandbox.close()
        self._bench.close()
