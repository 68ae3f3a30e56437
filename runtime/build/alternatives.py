"""Chooses, among the alternatives of each launch, the first that a device can build and launch."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyopencl as cl

from texelc.runtime.build import binary_cache, programs
from texelc.runtime.common.cache import read_entry, write_entry
from texelc.runtime.common.errors import DeviceError, warn
from texelc.runtime.common.progress import Progress
from texelc.runtime.format.plan import Alternative, Kernel, Launch, Plan
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import failures, invokers, vendors

Chosen = tuple[Launch, programs.Built]
_Verdict = programs.Built | DeviceError
"""This is a kernel's program, or the reason why the device cannot use it."""


def _version_in(text: str) -> int:
    found = re.search(r"(\d)\.(\d)", text)
    return int(found[1] + found[2]) if found else 0


def takes_language(device: cl.Device, version: int) -> bool:
    """A device of OpenCL 3.0 takes OpenCL C 3.0, although it may name 1.2 as its language."""
    return version <= _version_in(device.opencl_c_version) or 30 <= version <= _version_in(device.version)


def passes(queue: cl.CommandQueue, test: Kernel) -> bool:
    """Runs a self-test once for each driver, and tells whether it wrote 0."""
    path = binary_cache.path_of(queue.device, test, "verdict")
    if (known := read_entry(path)) is not None:
        return known == b"passed"
    own = cl.CommandQueue(queue.context, queue.device)  # The caller's queue may be waiting for an event.
    try:
        with invokers.deferred_invokers():
            kernel = cl.Kernel(programs.build(queue.context, queue.device, test), test.name)
        group = kernel.get_work_group_info(cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, queue.device)
        group, result = [max(1, size) for size in group], np.full(1, -1, np.int32)
        kernel.set_arg(0, buffer := cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=result))
        cl.enqueue_nd_range_kernel(own, kernel, group, group)
        cl.enqueue_copy(own, result, buffer)
    except (cl.Error, DeviceError):  # The cause may pass, so this verdict is not kept.
        return False
    write_entry(path, b"failed" if result[0] else b"passed")
    return not result[0]


class Chooser:
    """It serves all plans of one model, and warns once if any launch has to do without its first choice."""

    def __init__(self, queue: cl.CommandQueue, target: Target) -> None:
        self._queue, self._target, self._has_warned = queue, target, False
        self._refused: dict[tuple[Kernel, tuple[int, ...] | None], DeviceError] = {}

    def choose(
        self,
        launches: Sequence[tuple[Plan, Launch]],
        progress: Progress | None = None,
        meanwhile: programs.Meanwhile = None,
    ) -> list[Chosen]:
        """Returns each launch as the device is to make it, with its program. Kernels are built together."""
        waiting = {number: list(launch.choices) for number, (_, launch) in enumerate(launches)}
        chosen: dict[int, Chosen] = {}
        reasons: dict[int, DeviceError] = {}
        while waiting:
            trials = [(*launches[number], choices[0], len(choices) == 1) for number, choices in waiting.items()]
            verdicts = self._try(trials, progress, meanwhile)
            for (number, choices), verdict in zip(list(waiting.items()), verdicts, strict=True):
                choice = choices.pop(0)
                if not isinstance(verdict, DeviceError):
                    chosen[number] = replace(launches[number][1], alternatives=(), **vars(choice)), verdict
                    del waiting[number]
                elif choices:
                    reasons.setdefault(number, verdict)
                else:
                    raise verdict
        if reasons and not self._has_warned:
            self._has_warned, reason = True, str(reasons[min(reasons)]).removesuffix(f": {failures.REFIT}")
            warn(
                f"{len(reasons)} of {len(launches)} launches use a fallback kernel, which may be slower. "
                f"Compile for this device's own profile. The first reason: {reason:.600}"
            )
        return [chosen[number] for number in range(len(launches))]

    def _try(
        self,
        trials: Sequence[tuple[Plan, Launch, Alternative, bool]],
        progress: Progress | None,
        meanwhile: programs.Meanwhile,
    ) -> list[_Verdict]:
        """Each trial is a choice of a launch, and says whether it is the last."""
        keys = [(plan.kernels[choice.kernel], choice.local_size) for plan, _, choice, _ in trials]
        users = {key: (launch, is_last) for key, (_, launch, _, is_last) in zip(keys[::-1], trials[::-1], strict=True)}
        for key, (launch, is_last) in users.items():
            if key not in self._refused and (lack := self._lack(*key, is_last)):
                self._refused[key] = DeviceError(f"{_label(key[0], launch)} needs {lack}")
        kernels = list(dict.fromkeys(key[0] for key in keys if key not in self._refused))
        built = dict(zip(kernels, programs.try_all(self._queue, kernels, progress, meanwhile), strict=True))
        for key, (launch, _) in users.items():
            if key not in self._refused and (error := self._fault(built[key[0]], *key, launch)):
                self._refused[key] = error
        return [self._refused.get(key) or built[key[0]] for key in keys]

    def _lack(self, kernel: Kernel, group: tuple[int, ...] | None, is_last: bool) -> str | None:
        """Returns what rules a kernel out before it is built. The plan itself lists the needs of a last choice."""
        if not is_last:
            if missing := [name for name in kernel.features if not self._target.has(name)]:
                return f'the feature "{missing[0]}"'
            if math.prod(group or ()) > self._target.max_work_group:
                return f"work-groups of {math.prod(group or ())} items"
        if kernel.language > 12 and not takes_language(self._queue.device, kernel.language):
            return f"OpenCL C {kernel.language / 10}"
        if kernel.self_test is not None and not passes(self._queue, kernel.self_test):
            return f'a device that passes the self-test "{kernel.self_test.name}"'
        return None

    def _fault(
        self, program: _Verdict, kernel: Kernel, group: tuple[int, ...] | None, launch: Launch
    ) -> DeviceError | None:
        """A user's kernel may not be what its op declares, and any kernel may need too many registers."""
        if isinstance(program, DeviceError):
            return program
        label, device, query = _label(kernel, launch), self._queue.device, cl.kernel_work_group_info
        try:
            with invokers.deferred_invokers():
                instance = cl.Kernel(program, kernel.name)
        except cl.LogicError:
            return DeviceError(f"{label} is not in its source")
        if instance.num_args != len(launch.arguments):
            return DeviceError(
                f"{label} has {instance.num_args} parameters, "
                f"but needs {len(launch.arguments)}: one for each input, output and scratch buffer"
            )
        if vendors.is_nvidia(device):  # Its driver answers less than it allows.
            return None
        if (items := math.prod(group or ())) > (limit := instance.get_work_group_info(query.WORK_GROUP_SIZE, device)):
            return DeviceError(
                f"{label} runs in work-groups of {items} items, but with the registers that it needs, "
                f"the device allows {limit}: {failures.REFIT}"
            )
        if (local := instance.get_work_group_info(query.LOCAL_MEM_SIZE, device)) > device.local_mem_size:
            return DeviceError(f"{label} needs {local} bytes of local memory, of {device.local_mem_size}")
        return None


def _label(kernel: Kernel, launch: Launch) -> str:
    return f'the kernel "{kernel.name}" of "{", ".join(launch.nodes[:1])}"'
