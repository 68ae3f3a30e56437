"""Sessions leave nothing behind, and a process with the provider ends, forks and is interrupted cleanly."""

import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import onnxruntime as ort
import pytest
from support.onnx_graphs import parsed, random
from support.provider import session

import texelc
from texelc.interfaces.provider import c_api, library, memory, plugin

START = """
import numpy as np, onnxruntime as ort, os, signal, sys, time
from support.onnx_graphs import parsed
from support.provider import session
model = parsed("g (float[4096] x) => (float[4096] y) { y = Neg(x) }")
x = {"x": np.ones(4096, np.float32)}
def bound():
    ours = session(model)
    binding = ours.io_binding()
    binding.bind_cpu_input("x", x["x"])
    binding.bind_output("y", "gpu")
    ours.run_with_iobinding(binding)
    return [ours, binding, binding.get_outputs()[0]]
"""


def output_of(script):
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-c", START + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert (done.returncode, "Traceback" in done.stderr, "Exception ignored" in done.stderr) == (0, False, False), (
        done.stderr
    )
    return done.stdout


def test_a_dropped_session_frees_everything_at_once():
    model = parsed("g (float[4096] x) => (float[4096] y) { y = Neg(x) }")

    def held():
        models = sum(isinstance(each, texelc.Model) and not each._closed for each in gc.get_objects())
        return models, len(c_api.Struct._alive), len(c_api._immortal), len(memory._blocks), len(os.listdir("/dev/fd"))

    session(model).run(None, {"x": random(4096)})
    gc.collect()
    before, ours = held(), session(model)
    ours.run(None, {"x": random(4096)})
    assert held() > before
    del ours
    assert held() == before


def test_the_process_ends_with_sessions_and_tensors_alive():
    script = """
        import atexit, ctypes
        atexit.register(lambda: print("late", in_a_global[0].run(None, x)[0][0]))
        in_a_global, np.in_a_module, in_a_cycle = bound(), bound(), bound()
        in_a_cycle.append(in_a_cycle)
        del in_a_cycle
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(bound()))
        """
    assert output_of(script) == "late -1.0\n"


def test_a_forked_child_gets_an_error_and_can_end():
    script = """
        held = bound()
        if not os.fork():
            for use in lambda: held[0].run(None, x), held[2].numpy:
                try:
                    use()
                except Exception as error:
                    print("forked" in str(error))
            del held
            sys.exit()
        print(os.wait()[1], held[2].numpy()[0])
        """
    assert output_of(script) == "True\nTrue\n0 -1.0\n"


def test_a_signal_that_comes_before_a_callback_is_raised_inside_it():
    """libc's `qsort` stands in for onnxruntime: `map` sends the signal and calls it with no Python code between."""
    script = """
        import ctypes, functools, operator
        from texelc.interfaces.provider import c_api
        libc, calls = ctypes.PyDLL(None), []
        compare = ctypes.c_void_p(c_api.callback(lambda a, b: calls.append("called"), has_status=False))
        steps = functools.partial(getattr(libc, "raise"), 2), functools.partial(libc.qsort, b"ab", 2, 1, compare)
        try:
            list(map(operator.call, steps))
            time.sleep(0.5)
            time.sleep(0.5)
        except KeyboardInterrupt:
            print(calls)
        """
    assert output_of(script) == "['called']\n"


def test_where_the_provider_cannot_load_it_says_why(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ort, "__version__", "1.22.1")
        with pytest.raises(texelc.UnsupportedError, match=r"needs onnxruntime 1\.28 or later, and this is 1\.22\.1"):
            plugin.library_path.__wrapped__()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        with pytest.raises(texelc.UnsupportedError, match="on Linux, and this is darwin"):
            library.create({})
    monkeypatch.setattr(library, "_image", lambda *_: b"no library")
    with pytest.raises(texelc.UnsupportedError, match="does not open a library in memory"):
        library.create({})
