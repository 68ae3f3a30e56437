"""Builds kernels, and keeps the driver's binaries in memory and on disk."""

import functools
import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TypeAlias

import pyopencl as cl
import pyopencl.invoker

from texelc.runtime.build import build_processes, deferred_ptx
from texelc.runtime.build.binary_cache import path_of
from texelc.runtime.common.cache import cache_directory, read_entry, write_entry
from texelc.runtime.common.errors import DeviceError
from texelc.runtime.common.progress import Progress
from texelc.runtime.common.sandbox import CallFailed, Sandbox
from texelc.runtime.format.plan import Kernel
from texelc.runtime.opencl import description, devices

Built: TypeAlias = cl._cl._Program
"""This is the form of a built program that `cl.Kernel` takes."""

_MAX_THREADS = 8
_CHILD_SECONDS = 120

_cpu_build_lock = threading.Lock()


def try_all(
    queue: cl.CommandQueue, kernels: Sequence[Kernel], progress: Progress | None = None
) -> list[Built | DeviceError]:
    """Returns the program of each kernel, or why it has none. Drivers build outside the GIL, so threads overlap."""
    if queue.device.type & cl.device_type.CPU and not devices.is_simulator(queue.device):
        _share_out(queue, kernels, progress)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    programs = []
    try:
        for program in pool.map(functools.partial(_try, queue), kernels):
            programs.append(program)
            if progress is not None:
                progress("building kernels", len(programs), len(kernels))
    finally:
        pool.shutdown(cancel_futures=True)
    return programs


def _try(queue: cl.CommandQueue, kernel: Kernel) -> Built | DeviceError:
    try:
        return build(queue.context, queue.device, kernel)
    except DeviceError as error:
        return error


def _share_out(queue: cl.CommandQueue, kernels: Sequence[Kernel], progress: Progress | None) -> None:
    """Fills the cache, the longest kernels first, with the help of child processes if that pays."""
    uncached = (kernel for kernel in kernels if not path_of(queue.device, kernel).exists())
    missing = deque(sorted(uncached, key=lambda kernel: len(kernel.source)))
    total = len(missing)

    def help_out(child: Sandbox) -> None:
        target = description.describe(queue.device)
        place = target.name, target.driver, cache_directory().absolute()
        with suppress(IndexError, CallFailed, OSError):  # whatever a child leaves undone is built here afterwards
            while True:
                child.call(_CHILD_SECONDS, _build_into_cache, *place, missing.pop())

    with ThreadPoolExecutor(build_processes.MAX_CHILDREN) as pool, build_processes.borrowed(total) as children:
        try:
            helping = [pool.submit(help_out, child) for child in children]
            with suppress(IndexError):
                while children:
                    _try(queue, missing.pop())
                    if progress is not None:
                        progress("building kernels", total - len(missing) - 1, total)
            wait(helping)
        finally:
            missing.clear()


def _build_into_cache(name: str, driver: str, cache: Path, kernel: Kernel) -> None:
    os.environ["TEXELC_CACHE_DIR"] = str(cache)
    if (device := description.described_by(name, driver)) is not None:
        _build(devices.select(device).context, device, kernel)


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
