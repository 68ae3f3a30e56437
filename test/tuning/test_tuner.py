import os
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support.classifier import classifier

import texelc
from texelc._matmul import product_model
from texelc.compiler.driver import Compiler
from texelc.compiler.tuning import benches
from texelc.compiler.tuning.records import Records
from texelc.compiler.tuning.search import Search
from texelc.compiler.tuning.tasks import generate
from texelc.compiler.tuning.tuner import Tuner
from texelc.dialects.context import mlir_context
from texelc.runtime.build import trials
from texelc.runtime.common.sandbox import CallFailed, Sandbox
from texelc.runtime.opencl import description
from texelc.tools import cli

MODEL = product_model(np.dtype(np.float32))
SHAPES = {"a": (96, 256), "b": (256, 128)}
SLOW = {"schedule": "direct", "vector": 1, "rows": 1, "columns": 1}
FAST = {"schedule": "direct", "vector": 8, "rows": 4, "columns": 2}


@pytest.fixture
def target(device):
    if (described := description.describe(device)).kind != "cpu":
        pytest.skip("the configs above are a CPU's")
    return described


@pytest.fixture
def script(monkeypatch):
    """Has the search start from SLOW and propose what the test lists, so that no test depends on the clock."""
    proposals = []
    monkeypatch.setattr("texelc.compiler.tuning.search.as_fields", lambda schedule, config: SLOW)
    monkeypatch.setattr(Search, "propose", lambda search: proposals.pop(0) if proposals else None)
    return proposals


def best(path, target):
    (task,) = Compiler(MODEL, target).tasks([SHAPES], {})
    return Records.read(path).nearest(task.problem, target)[0][1].config


def test_a_failing_or_wrong_candidate_costs_only_itself(tmp_path, target, script, monkeypatch):
    damage = {
        2: lambda source: source + "not C",
        3: lambda source: source.replace(") {\n", ") {\n*(volatile __global int*)8 = 0;\n", 1),
        8: lambda source: source[: source.index(") {\n")] + ") {}",  # the fastest of all, and wrong
    }
    prepare = benches.LocalBench.prepare

    def prepare_damaged(bench, sandbox, task, fields):
        candidate = prepare(bench, sandbox, task, fields)
        kernel = candidate.trial.kernel
        kernel = replace(kernel, source=damage.get(fields["rows"], str)(kernel.source))
        return replace(candidate, trial=replace(candidate.trial, kernel=kernel))

    monkeypatch.setattr(benches.LocalBench, "prepare", prepare_damaged)
    script += [*(FAST | {"rows": rows} for rows in damage), FAST]
    result = texelc.tune(MODEL, tmp_path / "r", 300, target=target, shapes=SHAPES)
    assert (result["problems"], result["trials"], result["failures"]) == (1, 2, 3)
    assert best(tmp_path / "r", target) == FAST


def test_a_sandbox_survives_a_hang_and_a_crash():
    with closing(Sandbox()) as sandbox:
        for call in [(0.5, time.sleep, 600), (60, os.abort)]:
            with pytest.raises(CallFailed, match="crashed or hung"):
                sandbox.call(*call)
        assert sandbox.call(60, abs, -3) == 3


def test_an_interrupt_keeps_what_was_found(tmp_path, target, monkeypatch):
    found = threading.Event()
    monkeypatch.setattr(Search, "urgency", property(lambda search: bool(search.times) and (found.set() or 1)))

    def interrupt(activity, done, total):
        if found.is_set():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        texelc.tune(MODEL, tmp_path / "r", 300, target=target, shapes=SHAPES, progress=interrupt)
    assert best(tmp_path / "r", target)["schedule"] == "direct"


def test_the_command_writes_records_that_give_right_results(tmp_path, device, capsys):
    onnx.save(MODEL, model := tmp_path / "m.onnx")
    flags = ["--device", device.platform.name, "--shape", "a=96x256", "--shape", "b=256x128"]
    flags += ["--tuning", str(tmp_path / "r")]
    assert cli.main(["tune", str(model), "--budget", "6s", *flags]) == 0
    assert "1 problems" in capsys.readouterr().out
    assert cli.main(["run", str(model), "--check", *flags]) == 0


def test_tuning_needs_the_real_device(tmp_path):
    with pytest.raises(texelc.OptionError, match='has no "adreno-650"'):
        texelc.tune(MODEL, tmp_path / "r", target="adreno-650", shapes=SHAPES)


def test_a_cluster_that_loses_a_worker_finishes_every_trial(tmp_path, target, script, monkeypatch):
    distributed = pytest.importorskip("distributed")
    script += [FAST | {"unroll": unroll} for unroll in (1, 2, 4, 8)]
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        measure, victims = benches.ClusterBench.race, [cluster.workers[0]]

        def time_then_lose_a_worker(bench, *arguments):
            if len(script) < 3 and victims:
                nanny = victims.pop()
                threading.Timer(0.05, os.kill, (nanny.pid, 9)).start()
            return measure(bench, *arguments)

        monkeypatch.setattr(benches.ClusterBench, "race", time_then_lose_a_worker)
        with pytest.raises(texelc.DeviceError, match="no worker"):
            Tuner(replace(target, name="absent"), cluster.scheduler_address)
        result = texelc.tune(
            MODEL, tmp_path / "r", 300, target=target, shapes=SHAPES, scheduler=cluster.scheduler_address
        )
    assert not victims
    assert (result["trials"], result["failures"]) == (5, 0)
    assert best(tmp_path / "r", target)["rows"] == 4


def test_stripes_and_textures_can_be_raced_and_checked(target):
    shapes = [{"input": (1, 3, 64, 64)}]
    tasks = Compiler(classifier(), target, optimize="size", memory="texture").tasks(shapes, {})
    task = next(task for task in tasks if "texelc.stripe" in task.function)
    with mlir_context():
        default = Search(task, []).default
    first, second = generate(task, default), generate(task, default | {"rows": 1})
    bench = trials.Bench(target.name, target.driver)
    assert first.trial.scalars and first.trial.kernel != second.trial.kernel
    assert bench.agree(second.trial, second.weights(), first.trial, first.weights())
    assert not bench.agree(second.trial, {}, first.trial, first.weights())
