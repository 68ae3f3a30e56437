"""Builds kernels, and keeps the driver's binaries in memory and on disk."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TypeAlias

import pyopencl as cl
import pyopencl.invoker

from texelc.runtime.build import build_processes, deferred_ptx
from texelc.runtime.build.binary_cache import path_of
from texelc.runtime.common import forks, threads
from texelc.runtime.common.cache import cache_directory, read_entry, size_limit, write_entry
from texelc.runtime.common.errors import DeviceError
from texelc.runtime.common.progress import Progress
from texelc.runtime.common.sandbox import CallFailed, Sandbox
from texelc.runtime.format.plan import Kernel
from texelc.runtime.opencl import description, devices

Built: TypeAlias = cl._cl._Program
"""This is the form of a built program that `cl.Kernel` takes."""
Meanwhile: TypeAlias = Callable[[], object] | None
"""This is work that a caller can do while child processes build. If none do, it is left undone."""

_CHILD_SECONDS = 120
_MANY_NODES = 100

_cpu_build_lock = threading.Lock()


def try_all(
    queue: cl.CommandQueue, kernels: Sequence[Kernel], progress: Progress | None = None, meanwhile: Meanwhile = None
) -> list[Built | DeviceError]:
    """Returns the program of each kernel, or why it has none. Drivers build outside the GIL, so threads overlap."""
    programs = _by_children(queue, kernels, progress, meanwhile) if build_processes.most_children(queue.device) else {}
    rest = [kernel for kernel in kernels if kernel not in programs]
    for kernel, program in zip(rest, threads.in_threads(functools.partial(_try, queue), rest), strict=True):
        programs[kernel] = program
        if progress is not None:
            progress("building kernels", len(programs), len(kernels))
    return [programs[kernel] for kernel in kernels]


def _try(queue: cl.CommandQueue, kernel: Kernel) -> Built | DeviceError:
    try:
        return build(queue.context, queue.device, kernel)
    except DeviceError as error:
        return error


def _by_children(
    queue: cl.CommandQueue, kernels: Sequence[Kernel], progress: Progress | None, meanwhile: Meanwhile
) -> dict[Kernel, Built | DeviceError]:
    """Returns the programs that child processes have built into the cache, the longest first. They do so if that pays.

    This process only loads binaries then, so the driver's compiler takes none of its memory.
    """
    uncached = (kernel for kernel in kernels if size_limit() and not path_of(queue.device, kernel).exists())
    missing = deque(sorted(uncached, key=lambda kernel: len(kernel.source)))
    finished: SimpleQueue[Kernel | None] = SimpleQueue()

    def help_out(child: Sandbox) -> None:
        try:
            with suppress(IndexError, CallFailed, OSError):  # Whatever the children leave undone is built here.
                while build_in(child, queue.device, kernel := missing.pop()):
                    finished.put(kernel)
        finally:
            finished.put(None)

    programs = {}
    with build_processes.borrowed(queue.device, len(missing)) as children:
        try:
            for child in children:
                threading.Thread(target=help_out, args=[child]).start()
            if children and meanwhile is not None:
                meanwhile()
            for _ in children:
                for kernel in iter(finished.get, None):
                    programs[kernel] = _try(queue, kernel)
                    if progress is not None:
                        progress("building kernels", len(programs), len(kernels))
        finally:
            missing.clear()
    return programs


@contextmanager
def building_early(device: cl.Device, nodes: int) -> Iterator[Callable[[Kernel], None] | None]:
    """Starts children while a large model is compiled. If there are any, gives a function that hands them a kernel.

    They build those into the cache. Whatever they have not begun by the end is left to `try_all`.
    """
    is_wanted = nodes >= _MANY_NODES and size_limit() and not forks.driver_inherited()
    children = build_processes.take(device, nodes) if is_wanted else []
    waiting, is_over = SimpleQueue[Kernel | None](), threading.Event()

    def help_out(child: Sandbox) -> None:
        with suppress(CallFailed, OSError):  # `try_all` names the fault.
            child.prepare(_open, *_place(device))
            while (kernel := waiting.get()) is not None and not is_over.is_set():
                build_in(child, device, kernel)

    helpers, ended = [], list[Sandbox]()
    try:
        for child in children:
            (helper := threading.Thread(target=help_out, args=[child])).start()
            helpers.append(helper)
        yield waiting.put if children else None
    except (KeyboardInterrupt, SystemExit):  # After any other error, the model may be compiled again at once.
        ended, children = children, []
        for child in ended:
            child.end()
        raise
    finally:
        is_over.set()
        for _ in helpers:
            waiting.put(None)
        for helper in helpers:
            helper.join()
        for child in ended:
            child.close()
        build_processes.give_back(children)


def build_in(child: Sandbox, device: cl.Device, kernel: Kernel) -> bool:
    """Has a child process build a kernel into the cache. Returns whether it is there."""
    if not (path := path_of(device, kernel)).exists() and size_limit():
        child.call(_CHILD_SECONDS, _build_into_cache, _place(device), cache_directory().absolute(), kernel)
    return path.exists()


def _place(device: cl.Device) -> tuple[str, str]:
    target = description.describe(device)
    return target.name, target.driver


@functools.cache
def _open(name: str, driver: str) -> cl.CommandQueue | None:
    return None if (device := description.described_by(name, driver)) is None else devices.select(device)


def _build_into_cache(place: tuple[str, str], cache: Path, kernel: Kernel) -> None:
    os.environ["TEXELC_CACHE_DIR"] = str(cache)
    if (queue := _open(*place)) is not None:
        _build(queue.context, queue.device, kernel)


@functools.lru_cache(maxsize=128)  # a built program holds about 2 MB on Intel's runtime
def build(context: cl.Context, device: cl.Device, kernel: Kernel) -> Built:
    """CPU drivers take turns: with two builds at once, Intel's compiler now and then hangs, and Oclgrind crashes."""
    with _cpu_build_lock if device.type & cl.device_type.CPU else nullcontext():
        return _build(context, device, kernel)


def _binary(program: Built, device: cl.Device) -> bytes:
    return program.get_info(cl.program_info.BINARIES)[program.get_info(cl.program_info.DEVICES).index(device)]


def _build(context: cl.Context, device: cl.Device, kernel: Kernel) -> Built:
    """Goes round `cl.Program.build`, which adds options and keeps a cache of its own."""
    path = path_of(device, kernel)
    if (binary := read_entry(path)) is not None:
        with suppress(cl.Error):
            program = cl._cl._Program(context, [device], [bytes(binary)])
            program._build(kernel.options.encode(), [device])
            return program
    program = cl._cl._Program(context, kernel.source)
    try:
        program._build(kernel.options.encode(), [device])
        if deferred_ptx.is_wanted(kernel):
            program = cl._cl._Program(context, [device], [deferred_ptx.completed(_binary(program, device), kernel)])
            program._build(kernel.options.encode(), [device])
    except cl.Error as error:
        log = program.get_build_info(device, cl.program_build_info.LOG).strip()
        raise DeviceError(f'the driver cannot build the kernel "{kernel.name}":\n{log or error}') from None
    with suppress(cl.Error):
        write_entry(path, _binary(program, device))
    return program
