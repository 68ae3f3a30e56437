"""A shape that a run is waiting for is served by a draft, which a whole plan replaces in the background."""

import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.networks import random_network
from support.onnx_graphs import parsed, random, reference

import texelc
from texelc._compile import open_compiler
from texelc.compiler import drafts
from texelc.compiler.driver import Compiler
from texelc.compiler.emit import chains
from texelc.compiler.settings import targets
from texelc.plans import finisher
from texelc.runtime.build import programs
from texelc.runtime.format import steps
from texelc.runtime.format.request import Request
from texelc.runtime.opencl import description

CHAINED = replace(targets.resolve("desktop-gpu"), features=("arena_offsets", "ptx_chains"))
SOURCE = parsed(
    "g (float[n, 64] x) => (y) { t = MatMul(x, v)  r = Relu(t)  y = MatMul(r, w) }", v=random(64, 96), w=random(96, 48)
)
FEEDS = {rows: {"x": random(rows, 64)} for rows in (1, 2, 40, 500)}


@pytest.fixture(autouse=True)
def always_draft(monkeypatch):
    monkeypatch.setattr(drafts, "LEAST_SAVED", 1)
    monkeypatch.setattr(finisher, "QUIET_SECONDS", 600)


def drafted(device, source=SOURCE):
    model = texelc.compile(source, device)
    model.run(FEEDS[2]), model.run(FEEDS[40])
    return model


def leaves(model):
    return len(steps.leaves_of(model._plans.last_used().program.plan))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_right(model):
    for feeds in FEEDS.values():
        np.testing.assert_allclose(model.run(feeds)["y"], reference(SOURCE, feeds)[0], rtol=0, atol=2e-3)


def test_a_draft_is_right_at_all_sizes_and_has_the_bits_of_its_whole_plan(device):
    model = drafted(device)
    assert_right(model)
    before, weights = model.run(FEEDS[40])["y"], model._plans.last_used().session.weights
    assert leaves(model) == 1
    model.stats()
    held = model._plans.last_used().session.weights
    assert leaves(model) > 1 and all(held[each] is weights[each] for each in weights)
    assert {each.key for each in held.keys() - weights.keys()} <= chains.WEIGHTS.keys()
    np.testing.assert_array_equal(model.run(FEEDS[40])["y"], before)
    assert_right(model)


def test_the_child_leaves_no_run_anything_to_build(device, plan_cache, monkeypatch):
    monkeypatch.setattr(finisher, "QUIET_SECONDS", 0.1)
    model = drafted(device)
    binding = model.bind(FEEDS[500], {"y": (y := np.zeros((500, 48), np.float32))})
    wait_until(lambda: model._plans._finisher._thread is None)
    plan = model._plans.last_used().program.plan
    kernels = [leaf.kernels[each.kernel] for leaf in steps.leaves_of(plan) for each in steps.enqueued(leaf)]
    assert leaves(model) > 1 and all(programs.path_of(device, kernel).exists() for kernel in kernels)
    binding.run().wait()
    assert binding._plan.entry.program.plan is plan
    np.testing.assert_array_equal(y, model.run(FEEDS[500])["y"])


@pytest.mark.parametrize("is_finished", [False, True])
def test_the_cache_holds_a_draft_until_it_is_finished(device, plan_cache, monkeypatch, is_finished):
    with drafted(device) as model:
        if is_finished:
            model.specialise(FEEDS[2])
    monkeypatch.setattr(Compiler, "__init__", None)
    model = drafted(device)
    assert (leaves(model) > 1) == is_finished
    model.stats()
    assert leaves(model) > 1
    assert_right(model)


def test_the_cache_holds_the_weights_that_only_the_chains_read(plan_cache, monkeypatch):
    def draft():
        request = Request({"x": (40, 64)})
        return open_compiler(SOURCE, CHAINED).specialise(request, may_draft=True)

    draft()
    monkeypatch.setattr(Compiler, "__init__", None)
    again = draft()
    assert again.draft and all(again.weights[key]().size == make().size for key, make in chains.WEIGHTS.items())


def test_an_earlier_plan_serves_its_shape_until_the_whole_one_is_ready(device):
    model = texelc.compile(SOURCE, device)
    model.run(FEEDS[2]), model.run(FEEDS[1])
    (earlier,) = [each for each in model._plans.entries if each.is_general]
    model.run({"x": random(600, 64)})
    model.run(FEEDS[1])
    assert model._plans.last_used() is earlier
    model.stats()
    assert sum(each.is_general for each in model._plans.entries) == 1
    assert_right(model)


def test_a_draft_has_no_chains_and_finishes_as_the_plan_that_has():
    model, feeds = random_network(1, blocks=2)
    compiler = Compiler(model, CHAINED)
    request = Request({name: x.shape for name, x in feeds.items()})
    draft, whole = compiler.specialise(request, may_draft=True), compiler.specialise(request)
    assert not steps.chains(draft.plan) and steps.chains(whole.plan)
    assert drafts.finish(draft.draft.module) == whole.plan and draft.weights.keys() == whole.weights.keys()


def test_the_first_shape_gets_its_chains_later_with_the_same_bits(device, monkeypatch):
    if not description.describe(device).has("ptx_chains"):
        pytest.skip("the device has no chains")
    monkeypatch.setattr(finisher, "QUIET_SECONDS", 0.1)
    model = texelc.compile(SOURCE, device)
    before, first = model.run(FEEDS[40])["y"], model._plans.last_used()
    wait_until(lambda: model._plans._finisher._thread is None)
    whole = model._plans.last_used()
    assert not steps.chains(first.program.plan) and steps.chains(whole.program.plan) and whole.session.is_loaded({})
    np.testing.assert_array_equal(model.run(FEEDS[40])["y"], before)


def test_save_writes_the_whole_plan(device, tmp_path):
    drafted(device).save(tmp_path / "m.texelc")
    assert_right(loaded := texelc.load(tmp_path / "m.texelc", device))
    assert leaves(loaded) > 1


@pytest.mark.filterwarnings("error")
def test_a_failure_is_reported_once_and_the_draft_stays(device, monkeypatch):
    def fail(module):
        raise texelc.UnsupportedError("a planted fault")

    monkeypatch.setattr(drafts, "finish", fail)
    model = drafted(device)
    with pytest.warns(UserWarning, match="a planted fault"):
        model.stats()
    model.stats()
    assert_right(model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_the_child_ends_with_its_model(device, monkeypatch, ending):
    monkeypatch.setattr(finisher, "QUIET_SECONDS", 0.1)
    model = drafted(device)
    wait_until(lambda own=model._plans._finisher: own._child._child)
    child, thread = model._plans._finisher._child._child, model._plans._finisher._thread
    if ending == "close":
        model.close()
    del model
    thread.join(60)
    assert not thread.is_alive() and child.returncode


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_process_can_fork_and_exit_while_the_child_works(tmp_path):
    script = f"""
import os, sys, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from sizes.test_drafts import *
drafts.LEAST_SAVED, finisher.QUIET_SECONDS = 1, 0.1
wait_until(lambda own=(model := drafted(None))._plans._finisher: own._child._child)
child = model._plans._finisher._child._child
if not (forked := os.fork()):
    model.save({str(tmp_path / "m.texelc")!r})
    sys.exit(0)
print(child.pid, os.waitpid(forked, 0)[1])
"""
    done = subprocess.run([sys.executable, "-W", "ignore::DeprecationWarning", "-c", script], capture_output=True)
    child, status = done.stdout.split()
    assert (done.returncode, done.stderr, status) == (0, b"", b"0") and not Path("/proc", child.decode()).exists()
    assert_right(texelc.load(tmp_path / "m.texelc"))


def test_a_process_that_is_forked_during_a_compile_collects_its_garbage():
    script = """
import gc, os
from texelc.dialects.context import mlir_context
with mlir_context():
    if not (forked := os.fork()):
        os._exit(gc.isenabled())
    print(gc.isenabled(), os.waitstatus_to_exitcode(os.waitpid(forked, 0)[1]))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout.split() == [b"False", b"1"]


@pytest.mark.parametrize("stage", ["compiling", "building kernels"])
def test_a_known_shape_runs_while_another_thread_waits_for_a_plan(device, stage):
    is_waiting, may_go_on = threading.Event(), threading.Event()

    def progress(activity, *_):
        if activity == stage and threading.current_thread() is not threading.main_thread():
            is_waiting.set()
            may_go_on.wait(120)

    model = texelc.compile(SOURCE, device, progress=progress)
    expected = model.run(FEEDS[2])["y"]
    (other := threading.Thread(target=model.run, args=[FEEDS[40]])).start()
    assert is_waiting.wait(120)
    np.testing.assert_array_equal(model.run(FEEDS[2])["y"], expected)
    assert other.is_alive()
    may_go_on.set()
    other.join()
