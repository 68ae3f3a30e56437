"""The tuner times a whole model in several ways, and a compile follows its record."""

import itertools
from dataclasses import replace

import pytest
from support import drivers
from support.networks import Network
from support.onnx_graphs import check

import texelc
from texelc import _switches
from texelc.compiler.driver import Compiler
from texelc.compiler.passes.regions import fuse_layers
from texelc.compiler.settings import targets
from texelc.compiler.tuning import switches
from texelc.compiler.tuning.records import Record, Records
from texelc.compiler.tuning.search import Search
from texelc.dialects.context import mlir_context
from texelc.runtime.format.request import Request


@pytest.mark.parametrize(("faster", "launches"), [("joined", 1), ("apart", 2)])
def test_the_faster_plan_is_recorded(device, tmp_path, monkeypatch, faster, launches):
    def scripted_time(model, feeds):
        model.run(feeds)
        return 100 if (model.stats()["kernels"] == 1) == (faster == "joined") else 200

    monkeypatch.setattr(fuse_layers, "MARGIN", 1e3)
    monkeypatch.setattr(_switches, "_turn", scripted_time)
    net, records = Network((1, 8, 12, 12)), tmp_path / "model.tuning"
    source, target = net.model(net.conv(net.conv("x", group=8), 16, 1)), drivers.unchained(device)
    texelc.tune(source, records, 0.1, device=device, target=target)
    assert texelc.compile(source, device, target, tuning=records).stats()["launches"] == launches
    check(source, net.feeds, device=device, target=target, tuning=records)


@pytest.mark.parametrize("faster", ["tuned", "untuned"])
def test_configs_that_slow_the_whole_model_are_set_aside(device, tmp_path, monkeypatch, faster):
    net, path, target = Network((1, 8, 32, 32)), tmp_path / "model.tuning", drivers.unchained(device)
    source, shapes = net.model(net.node("Tanh", ["x"])), {"x": (1, 8, 32, 32)}
    (task,) = Compiler(source, target).tasks([shapes], {})
    with mlir_context():
        config = Search(task, []).default | {"vector": 1, "repeat": 2}
    Records([Record(target.name, target.driver, task.problem, config, 1.0)]).write(path)

    def plan(tuning):
        return Compiler(source, target, tuning=tuning).specialise(Request(shapes)).plan

    plans = {"tuned": plan(path), "untuned": plan(None)}
    assert plans["tuned"] != plans["untuned"]
    times = itertools.cycle(100 if name == faster else 200 for name in plans)
    monkeypatch.setattr(_switches, "_turn", lambda model, feeds: next(times))
    _switches.choose(Compiler(source, target, tuning=path), device, shapes, {}, path)
    assert plan(path) == plans[faster]


def test_where_launches_are_chained_only_a_model_that_was_timed_whole_takes_short_or_borrowed_records(tmp_path):
    net, path = Network((1, 8, 32, 32)), tmp_path / "model.tuning"
    source, request = net.model(net.node("Tanh", ["x"])), Request({"x": (1, 8, 32, 32)})
    target = replace(targets.resolve("desktop-gpu"), features=("ptx_chains",))
    (task,) = (compiler := Compiler(source, target)).tasks([request.shapes], {})
    with mlir_context():
        config = Search(task, []).default | {"vector": 1, "repeat": 2}
        whole = switches.problem_of(compiler.imported_with(request.shapes, {})[0])
    near = replace(task.problem, sizes=(*task.problem.sizes[:-1], task.problem.sizes[-1] + 1))

    def is_taken(problem, microseconds, *others):
        Records([Record(target.name, target.driver, problem, config, microseconds), *others]).write(path)
        return Compiler(source, target, tuning=path).specialise(request).plan != compiler.specialise(request).plan

    assert (is_taken(task.problem, 3), is_taken(task.problem, 300), is_taken(near, 300)) == (False, True, False)
    timed = Record(target.name, target.driver, whole, switches.as_fields(()), 5)
    assert is_taken(task.problem, 3, timed) and is_taken(near, 3, timed)
