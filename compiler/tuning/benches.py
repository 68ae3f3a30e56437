"""Where candidates are built and timed: in child processes here, or on the workers of a Dask cluster."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from texelc.compiler.tuning.tasks import Candidate, Fields, Task, generate
from texelc.runtime.build import trials
from texelc.runtime.common.errors import DeviceError, OptionError
from texelc.runtime.common.sandbox import CallFailed, Sandbox
from texelc.runtime.format.target import Target


class _Turns:
    """Lets many build at once, and one time. On a CPU device, builds also wait while anything is timed."""

    def __init__(self, builds_disturb: bool) -> None:
        self._builds_disturb = builds_disturb
        self._changed = threading.Condition()
        self._building = self._waiting = 0
        self._device = threading.Lock()

    @contextmanager
    def building(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting)
            self._building += 1
        try:
            yield
        finally:
            with self._changed:
                self._building -= 1
                self._changed.notify_all()

    @contextmanager
    def timing(self) -> Iterator[None]:
        with self._changed:
            self._waiting += self._builds_disturb
            self._changed.wait_for(lambda: not (self._builds_disturb and self._building))
        try:
            with self._device:
                yield
        finally:
            with self._changed:
                self._waiting -= self._builds_disturb
                self._changed.notify_all()


def _agree(device: str, driver: str, candidate: Candidate, reference: Candidate) -> bool:
    pair = candidate.trial, candidate.weights(), reference.trial, reference.weights()
    return trials.on_bench(device, driver, "agree", *pair)


class LocalBench:
    """Each method takes the calling thread's sandbox, and raises `CallFailed` if the candidate fails."""

    def __init__(self, target: Target) -> None:
        self._device = target.name, target.driver
        self._turns = _Turns(target.kind == "cpu")

    def prepare(self, sandbox: Sandbox, task: Task, fields: Fields) -> Candidate:
        with self._turns.building():
            candidate = sandbox.call(trials.TIME_LIMIT, generate, task, fields)
            sandbox.call(trials.TIME_LIMIT, trials.on_bench, *self._device, "build", candidate.trial)
        return candidate

    def time(self, sandbox: Sandbox, candidate: Candidate) -> float:
        with self._turns.timing():
            return sandbox.call(trials.TIME_LIMIT, trials.on_bench, *self._device, "time", candidate.trial)

    def race(self, sandbox: Sandbox, candidate: Candidate, rival: Candidate) -> float:
        with self._turns.building():
            sandbox.call(trials.TIME_LIMIT, trials.on_bench, *self._device, "build", rival.trial)
        with self._turns.timing():
            return sandbox.call(trials.TIME_LIMIT, trials.on_bench, *self._device, "race", candidate.trial, rival.trial)

    def agree(self, sandbox: Sandbox, candidate: Candidate, reference: Candidate) -> bool:
        with self._turns.building():
            return sandbox.call(trials.TIME_LIMIT, _agree, *self._device, candidate, reference)

    def close(self) -> None:
        pass


class ClusterBench:
    """The same on the workers that have the target's device. The trials of a lost worker go to the others."""

    def __init__(self, target: Target, address: str) -> None:
        try:
            import distributed
        except ModuleNotFoundError:
            raise OptionError("tuning on a cluster needs Dask: pip install 'texelc[cluster]'") from None
        self._device = target.name, target.driver
        try:
            self._client = distributed.Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OptionError(f"cannot reach the Dask scheduler {address}: {error}") from None
        answers = self._client.run(trials.has_device, *self._device, on_error="ignore")
        self.workers = [worker for worker, has_it in answers.items() if has_it]
        if not self.workers:
            self.close()
            raise DeviceError(
                f'no worker of {address} has texelc and the device "{target.name}" with "{target.driver}"'
            )

    def _remote(self, method: str, *arguments: Any) -> Any:
        call = (trials.in_sandbox, *self._device, method, *arguments)
        future = self._client.submit(*call, workers=self.workers, pure=False)
        try:
            return future.result(timeout=2 * trials.TIME_LIMIT)
        except Exception as error:  # Dask has many ways to say that a worker or the scheduler is gone.
            raise CallFailed(str(error)) from None

    def prepare(self, sandbox: Sandbox, task: Task, fields: Fields) -> Candidate:
        return sandbox.call(trials.TIME_LIMIT, generate, task, fields)

    def time(self, sandbox: Sandbox, candidate: Candidate) -> float:
        return self._remote("time", candidate.trial)

    def race(self, sandbox: Sandbox, candidate: Candidate, rival: Candidate) -> float:
        return self._remote("race", candidate.trial, rival.trial)

    def agree(self, sandbox: Sandbox, candidate: Candidate, reference: Candidate) -> bool:
        return self._remote("agree", candidate.trial, candidate.weights(), reference.trial, reference.weights())

    def close(self) -> None:
        self._client.close()
