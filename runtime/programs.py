"""Builds kernels, and keeps the driver's binaries in memory and on disk."""

import functools
import hashlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeAlias

import pyopencl as cl
import pyopencl.invoker

from texelc.runtime import builders, devices
from texelc.runtime.errors import ArtifactError, DeviceError, OptionError
from texelc.runtime.files import cache_directory, replacing
from texelc.runtime.plan import Kernel
from texelc.runtime.sandbox import CallFailed, Sandbox

Progress = Callable[[str, int, int], None]
"""Receives what is being done, how many parts are finished, and how many there are."""

Built: TypeAlias = cl._cl._Program
"""What `cl.Kernel` takes."""

_DIGEST_BYTES = hashlib.sha256().digest_size
_MAX_THREADS = 8
_CHILD_SECONDS = 120

_cpu_build_lock = threading.Lock()
_invoker_lock = threading.Lock()


def check_progress(progress: Progress | None) -> None:
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function, not {progress!r:.80}")


def build_all(queue: cl.CommandQueue, kernels: Sequence[Kernel], progress: Progress | None = None) -> list[Built]:
    """The built program of each kernel. Drivers build outside the GIL, so threads overlap."""
    if queue.device.type & cl.device_type.CPU and not devices.is_simulator(queue.device):
        _share_out(queue, kernels, progress)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    programs = []
    try:
        for program in pool.map(functools.partial(build, queue.context, queue.device), kernels):
            programs.append(program)
            if progress is not None:
                progress("building kernels", len(programs), len(kernels))
    finally:
        pool.shutdown(cancel_futures=True)
    return programs


def _share_out(queue: cl.CommandQueue, kernels: Sequence[Kernel], progress: Progress | None) -> None:
    """Fills the cache, the longest kernels first, with the help of child processes if that pays."""
    uncached = (kernel for kernel in kernels if not _cache_path(queue.device, kernel).exists())
    missing = deque(sorted(uncached, key=lambda kernel: len(kernel.source)))
    total = len(missing)

    def help_out(child: Sandbox) -> None:
        target = devices.describe(queue.device)
        place = target.name, target.driver, cache_directory().absolute()
        with suppress(IndexError, CallFailed, OSError):  # whatever a child leaves undone is built here afterwards
            while True:
                child.call(_CHILD_SECONDS, _build_into_cache, *place, missing.pop())

    with ThreadPoolExecutor(builders.MAX_CHILDREN) as pool, builders.borrowed(total) as children:
        try:
            helping = [pool.submit(help_out, child) for child in children]
            with suppress(IndexError):
                while children:
                    build(queue.context, queue.device, missing.pop())
                    if progress is not None:
                        progress("building kernels", total - len(missing) - 1, total)
            wait(helping)
        finally:
            missing.clear()


def _build_into_cache(name: str, driver: str, cache: Path, kernel: Kernel) -> None:
    os.environ["TEXELC_CACHE_DIR"] = str(cache)
    if (device := devices.described_by(name, driver)) is not None:
        _build(devices.select(device).context, device, kernel)


@functools.lru_cache(maxsize=128)  # a built program holds about 2 MB on Intel's runtime
def build(context: cl.Context, device: cl.Device, kernel: Kernel) -> Built:
    """CPU drivers take turns: with two builds at once, Intel's compiler now and then hangs, and Oclgrind crashes."""
    with _cpu_build_lock if device.type & cl.device_type.CPU else nullcontext():
        return _build(context, device, kernel)


def _build(context: cl.Context, device: cl.Device, kernel: Kernel) -> Built:
    """Goes round `cl.Program.build`, which adds options and keeps a cache of its own."""
    path = _cache_path(device, kernel)
    if (binary := _read_entry(path)) is not None:
        with suppress(cl.Error):
            program = cl._cl._Program(context, [device], [binary])
            program._build(_options(kernel), [device])
            return program
    program = cl._cl._Program(context, kernel.source)
    try:
        program._build(_options(kernel), [device])
    except cl.Error as error:
        log = program.get_build_info(device, cl.program_build_info.LOG).strip()
        raise DeviceError(f'the driver cannot build the kernel "{kernel.name}":\n{log or error}') from None
    with suppress(cl.Error):
        position = program.get_info(cl.program_info.DEVICES).index(device)
        _write_entry(path, program.get_info(cl.program_info.BINARIES)[position])
    return program


def _options(kernel: Kernel) -> bytes:
    return b"-cl-std=CL1.2" + (b" -cl-nv-maxrregcount=%d" % kernel.max_registers if kernel.max_registers else b"")


def _cache_path(device: cl.Device, kernel: Kernel) -> Path:
    platform = device.platform
    # The vector width tells apart processors that a virtual machine gives one name.
    machine = (device.name, device.version, device.native_vector_width_float, device.extensions)
    key = repr((kernel.source, _options(kernel), machine, platform.name, platform.version, device.driver_version))
    return cache_directory() / "binaries" / hashlib.sha256(key.encode()).hexdigest()


def _read_entry(path: Path) -> bytes | None:
    """An entry starts with the digest of the rest: drivers crash on a damaged binary."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, binary = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _write_entry(path: Path, binary: bytes) -> None:
    """A cache that cannot be written costs time, and nothing else."""
    with suppress(OSError, ArtifactError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(path, durable=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)


@contextmanager
def deferred_invokers() -> Iterator[None]:
    """Makes a `cl.Kernel` cheap to create.

    pyopencl generates Python code for the `__call__` of each one, which takes up to 3 ms and which a plan
    never uses. Here that waits for the first call, so a kernel that another thread creates still works.
    """
    with _invoker_lock:
        generate = pyopencl.invoker.generate_enqueue_and_set_args

        def defer(*args: Any, **kwargs: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
            pair = functools.cache(lambda: generate(*args, **kwargs))
            return lambda *a, **k: pair()[0](*a, **k), lambda *a, **k: pair()[1](*a, **k)

        pyopencl.invoker.generate_enqueue_and_set_args = defer
        try:
            yield
        finally:
            pyopencl.invoker.generate_enqueue_and_set_args = generate
