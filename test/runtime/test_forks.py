"""A forked child works or says what to do, and never hangs. Each case has a process of its own."""

import copy
import pickle
import subprocess
import sys

import pytest
from support import plans

import texelc
from texelc.runtime.format.files import artifact

SHAPE = (1, 2, 3, 4)
PRELUDE = """
import gc, os, signal, sys, threading, numpy as np, texelc
x = {"x": np.ones((1, 2, 3, 4), "f4")}

def fork_while_held(lock):
    held = threading.Event()
    threading.Thread(target=lambda: (lock.acquire(), held.set(), threading.Event().wait()), daemon=True).start()
    held.wait()
    if child := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    signal.alarm(100)
"""


def output_of(script, *arguments):
    result = subprocess.run([sys.executable, "-c", PRELUDE + script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.fixture
def saved(tmp_path):
    artifact.write(path := str(tmp_path / "m.texelc"), plans.SIGNATURE, [plans.scale_and_shift(SHAPE)])
    return path


def test_a_child_that_inherits_a_driver_is_refused_and_exits(saved, each_device):
    script = """
model = texelc.load(*sys.argv[1:])
model.run(x)
binding = model.bind(x, {"y": np.empty_like(x["x"])})
binding.run()
fork_while_held(model._lock)
for call in (
    lambda: model.run(x), lambda: model.profile(x), lambda: model.bind(x, {}), lambda: model.host_array("x"),
    binding.run, lambda: texelc.load(sys.argv[1]), lambda: texelc.matmul(x["x"], x["x"]),
):
    try:
        call()
    except texelc.DeviceError as error:
        print("forked" in str(error) and "spawn" in str(error))
print(model.stats()["launches"])
binding.close(), model.close()
del model, binding, call
gc.collect()
"""
    assert output_of(script, saved, each_device.platform.name) == ["True"] * 7 + ["2"]


def test_a_model_that_was_compiled_for_a_target_runs_in_a_child():
    script = """
from texelc.dialects import context
text = b'<ir_version: 8, opset_import: ["" : 17]> g (float[n, 2, 3, 4] x) => (float[n, 2, 3, 4] y) { y = Neg(x) }'
model = texelc.compile(text, target="cpu")
fork_while_held(context._lock)
print(model.run(x)["y"].sum())
"""
    assert output_of(script) == ["-24.0"]


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_pickling_says_what_to_do(saved, duplicate):
    session = texelc.InferenceSession(saved)
    for each in (session, session.model, session.model.bind({"x": plans.sample(SHAPE)}, {})):
        with pytest.raises(texelc.Error, match=r"cannot be pickled.*texelc\.load"):
            duplicate(each)


def test_a_process_ends_cleanly_while_a_daemon_thread_runs_a_model(saved, each_device):
    """An exit handler may still wait for that thread's results."""
    script = """
import atexit
served = threading.Semaphore(0)
model = texelc.load(*sys.argv[1:])
def serve():
    while model.run(x):
        served.release()
threading.Thread(target=serve, daemon=True).start()
served.acquire()
atexit.register(lambda: print(all(served.acquire(timeout=20) for _ in range(served._value + 3))))
"""
    assert output_of(script, saved, each_device.platform.name) == ["True"]
