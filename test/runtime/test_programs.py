import contextlib
import os
import threading
import time
from contextlib import contextmanager

import numpy as np
import pyopencl as cl
import pytest
from support import drivers
from support.onnx_graphs import graph

import texelc
from texelc.compiler.driver import Compiler
from texelc.runtime.build import binary_cache, build_processes, programs
from texelc.runtime.common import threads
from texelc.runtime.common.sandbox import Sandbox
from texelc.runtime.format.plan import Kernel
from texelc.runtime.format.request import Request
from texelc.runtime.opencl import devices, invokers

ANSWER = Kernel("answer", "kernel void answer(global int *out) { *out = 42; }")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXELC_CACHE_DIR", str(tmp_path))
    return tmp_path / "binaries"


def origins(queue, kernel=ANSWER):
    """Builds and runs a kernel as a new process would, and tells what the driver was given."""
    given, create = [], cl._cl._Program

    def watched(context, *rest):
        given.append("source" if len(rest) == 1 else "binary")
        return create(context, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cl._cl, "_Program", watched)
        program = programs.build.__wrapped__(queue.context, queue.device, kernel)
    with invokers.deferred_invokers():
        launch = cl.Kernel(program, kernel.name)
    out, result = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4), np.zeros(1, np.int32)
    launch(queue, (1,), None, out)
    cl.enqueue_copy(queue, result, out)
    assert result[0] == 42
    return given


def test_a_binary_is_cached_and_rebuilt_when_damaged(each_device, cache):
    queue = devices.select(each_device)
    assert origins(queue) == ["source"]
    assert origins(queue) == ["binary"]
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert origins(queue) == ["source"]
    assert origins(queue) == ["binary"]


def test_the_key_holds_the_source_and_the_options(device, cache):
    queue = devices.select(device)
    origins(queue)
    assert origins(queue, Kernel("answer", ANSWER.source + "\n")) == ["source"]
    assert origins(queue, Kernel("answer", ANSWER.source, "-cl-std=CL1.2 -w")) == ["source"]


def test_a_cache_that_cannot_be_written_is_no_error(device, cache):
    cache.write_text("a file where the folder belongs")
    assert origins(devices.select(device)) == ["source"]


def test_a_process_builds_a_kernel_once(device):
    steps = []
    first = programs.try_all(devices.select(device), [ANSWER], lambda *step: steps.append(step))
    assert programs.try_all(devices.select(device), [ANSWER])[0] is first[0]
    assert steps == [("building kernels", 1, 1)]


def test_a_build_error_shows_the_log(each_device, cache):
    broken = Kernel("broken", "kernel void broken(global int *out) {\n*out = undeclared_name; }")
    with pytest.raises(texelc.DeviceError, match=r'(?s)kernel "broken".*2:8.*undeclared_name'):
        programs.build(devices.select(each_device).context, each_device, broken)
    assert not cache.exists()


def test_a_cpu_driver_builds_one_kernel_at_a_time(each_device, monkeypatch):
    both_inside, overlapped = threading.Barrier(2), []

    def wait_for_the_other(context, device, kernel):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_inside.wait(0.2)
            overlapped.append(kernel)

    monkeypatch.setattr(programs, "_build", wait_for_the_other)
    monkeypatch.setattr(threads, "cores", lambda: 2)
    programs.try_all(devices.select(each_device), [Kernel("first", "never built"), Kernel("second", "never built")])
    assert not overlapped


def test_child_processes_share_the_builds_of_a_large_plan(device, tmp_path, monkeypatch):
    monkeypatch.setattr(build_processes, "MAX_CHILDREN", 2)
    if not build_processes.most_children(device):
        pytest.skip("this driver builds in threads")
    kernels = [Kernel("k", f"kernel void k(global int* x) {{ *x = {n}; }} // {tmp_path.name}") for n in range(4)]
    monkeypatch.setenv("TEXELC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(build_processes, "KERNELS_TO_START", 2)
    monkeypatch.setattr(programs, "build", lambda *_: None)  # so all that reaches the cache is the children's
    programs.try_all(devices.select(device), kernels)
    assert all(binary_cache.path_of(device, kernel).exists() for kernel in kernels)


def test_children_build_kernels_while_the_compiler_makes_the_next(device, tmp_path, monkeypatch):
    monkeypatch.setattr(build_processes, "MAX_CHILDREN", 2)
    if not build_processes.most_children(device):
        pytest.skip("this driver builds in threads")
    monkeypatch.setenv("TEXELC_CACHE_DIR", str(tmp_path))
    body = "  ".join(f"x{n + 1} = {'Softmax' if n % 30 == 29 else 'Sin'}(x{n})" for n in range(100))
    feeds, handed = {"x0": np.ones((3, 5), np.float32)}, []
    compiler = Compiler(graph(f"{body}  y = Neg(x100)", feeds), drivers.unchained(device))

    @contextmanager
    def builder(nodes):
        with programs.building_early(device, nodes) as build:
            yield lambda kernel: (handed.append(kernel), build(kernel))
            deadline = time.monotonic() + 120
            while not all(binary_cache.path_of(device, kernel).exists() for kernel in handed):
                assert time.monotonic() < deadline
                time.sleep(0.02)

    compiler.builder = builder
    plan = compiler.specialise(Request({"x0": (3, 5)})).plan
    assert len(plan.kernels) > 1 and set(handed) == set(plan.kernels)


def test_an_interrupt_ends_the_early_builds_at_once(device, monkeypatch):
    monkeypatch.setattr(build_processes, "take", lambda *_: [Sandbox()])
    monkeypatch.setattr(programs, "build_in", lambda child, *_: (has_begun.set(), child.call(600, time.sleep, 600)))
    has_begun = threading.Event()
    with pytest.raises(KeyboardInterrupt), programs.building_early(device, 1000) as build:
        build(ANSWER)
        has_begun.wait()
        raise KeyboardInterrupt


def test_children_start_once_builds_recur_and_stay_until_they_are_idle(monkeypatch, each_device):
    monkeypatch.setattr(build_processes, "_by_process", {})
    monkeypatch.setattr(build_processes, "MAX_CHILDREN", 2)
    monkeypatch.setattr(threads, "cores", lambda: 2)

    def children(kernels=2 * build_processes.KERNELS_TO_SHARE):
        with build_processes.borrowed(each_device, kernels) as sandboxes:
            return sorted(sandbox.call(60, os.getpid) for sandbox in sandboxes)

    assert children() == []
    child, other = children()
    assert children() == [child, other] and children(kernels=1) in ([child], [other])
    monkeypatch.setattr(build_processes, "IDLE_SECONDS", 0)
    children()
    build_processes._by_process[os.getpid()]._timer.join()
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
