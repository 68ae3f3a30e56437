"""The status buffer, through which kernels report that a run went wrong. It has a word for each of a plan's checks."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from texelc.runtime.common.errors import InputError
from texelc.runtime.format.checks import Check, describe, failed
from texelc.runtime.opencl.buffers import allocate, allocate_on_host


class Fault(InputError):
    """A kernel has found that its run went wrong. The run's outputs are of no use, but the model stays usable."""


class Overflow(Fault):
    """A finite value did not fit in half. Keeping `nodes` in fp32 mends that."""

    def __init__(self, message: str, nodes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.nodes = tuple(nodes)


class StatusBuffer:
    """Its words stay set from run to run, until `check` has reported them."""

    def __init__(self, queue: cl.CommandQueue, checks: Sequence[Check]) -> None:
        self._queue, self._checks = queue, checks
        self._words, self._clean = np.zeros(len(checks), np.int32), bytes(4 * len(checks))
        # NVIDIA's kernels can store straight into pinned memory, which spares each run a transfer.
        pinned = allocate_on_host(queue, len(self._clean)) if checks else None
        self._is_mapped = pinned is not None
        self.memory = pinned or allocate(queue.context, len(self._clean))
        if self._is_mapped:
            mapper = cl.CommandQueue(queue.context, queue.device)  # The caller's queue may be waiting for an event.
            access = cl.map_flags.READ | cl.map_flags.WRITE
            self._words = cl.enqueue_map_buffer(mapper, pinned, access, 0, len(checks), np.int32)[0]
        self._clear()

    def fetch(self, queue: cl.CommandQueue) -> list[cl.Event]:
        """Starts to bring the words to the host, after the work that is enqueued. The caller must keep the events."""
        if self._is_mapped or not self._checks:
            return []
        return [cl.enqueue_copy(queue, self._words, self.memory, is_blocking=False)]

    def is_clean(self) -> bool:
        """Tells whether none of the words that have arrived so far is set. It does not wait."""
        return self._words.tobytes() == self._clean

    @property
    def shows_fault(self) -> bool:
        """Tells whether the words that have arrived so far show a fault. It does not wait."""
        return not self.is_clean() and bool(failed(self._checks, self._words.tolist()))

    def check(self) -> None:
        """Does as `settle` does, if any word that has arrived so far is set."""
        if not self.is_clean():
            self.settle()

    def settle(self) -> None:
        """Waits for all enqueued runs, clears the words, and raises the first `Fault` that they showed."""
        if not self._checks:
            return
        transfers = self.fetch(self._queue)
        self._queue.finish()
        del transfers
        faults = failed(self._checks, self._words.tolist())
        self._clear()
        if faults and faults[0][0].kind == "index":
            raise Fault(describe(*faults[0]))
        if faults:
            nodes = dict.fromkeys(check.node for check, _ in faults if check.kind != "index")
            raise Overflow(describe(*faults[0]), list(nodes))

    def _clear(self) -> None:
        self._words[...] = 0
        if self._checks and not self._is_mapped:
            cl.enqueue_fill_buffer(self._queue, self.memory, np.int32(0), 0, len(self._clean))
