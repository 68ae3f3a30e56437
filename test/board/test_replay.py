"""Launches that stay the same are recorded in the driver, and never replayed once they have changed."""

import random as draws
from dataclasses import replace

import models
import numpy as np
import pytest
from support import awkward, boards, exported
from support.comparison import model_path
from support.generator.trial import Trial
from support.onnx_graphs import random, reference

import texelc

SLOW_LAUNCHES = 1000
"""So many microseconds for each launch leave no doubt about which way is faster, however busy the machine is."""
RUNS = [{"x0": random(rows, 16, seed=seed)} for seed, rows in enumerate([8] * 4 + [5] * 4 + [300] * 3 + [8] * 3)]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    model = texelc.compile(boards.chain(), target="mali-g52", shapes={"x0": (range(1, 301), 16)})
    model.save(folder / "m.texelc")
    return exported.build(model, folder)


def assert_right(results):
    for (y, _), feeds in zip(results, RUNS, strict=False):
        np.testing.assert_allclose(y, reference(boards.chain(), feeds)[0], atol=1e-4)


@pytest.mark.parametrize("board", ["pixel", "adreno"])
def test_a_recording_follows_sizes_and_memory(board, chain, tmp_path, monkeypatch):
    monkeypatch.setenv("TEXELC_CACHE_DIR", str(tmp_path))
    habits = replace(awkward.BOARDS[board], launch_us=SLOW_LAUNCHES)
    for results in (
        awkward.run(habits, boards.warm_runs_in_python, chain / "m.texelc", RUNS),
        awkward.run(habits, boards.warm_runs_in_c, chain, RUNS, {}, in_c=True),
    ):
        assert_right(results)
        replayed = [(counts["replays"], counts["launches"]) == (1, 0) for _, counts in results]
        assert all(replayed[number] for number in (2, 3, 6, 7, 10, 13)) and not any(replayed[4:6])


def test_a_ring_of_buffers_leaves_only_the_first_launch_unrecorded(tmp_path):
    frames, source = [random(8, 16, seed=seed) for seed in range(6)], boards.chain()
    exported.build(texelc.compile(source, target="mali-g52", shapes={"x0": (8, 16)}), tmp_path)
    habits = replace(awkward.PIXEL, launch_us=SLOW_LAUNCHES)
    results = awkward.run(habits, boards.through_dma_bufs_in_c, tmp_path, frames, 0, in_c=True)
    for (outputs, _), x in zip(results, frames, strict=True):
        np.testing.assert_allclose(outputs["x5"], reference(source, {"x0": x})[0], atol=1e-4)
    assert [(counts["launches"], counts["replays"]) for _, counts in results[2:]] == [(1, 1)] * 4


@pytest.mark.slow
def test_a_driver_that_was_found_no_faster_is_not_asked_to_replay(chain, tmp_path):
    habits, options = replace(awkward.PIXEL, launch_us=SLOW_LAUNCHES), {"cache_folder": str(tmp_path)}
    awkward.run(habits, boards.warm_runs_in_c, chain, [], options, in_c=True)
    (verdict,) = tmp_path.glob("replay-*.passed")
    verdict.rename(verdict.with_suffix(".failed"))
    for replay, replays in (exported.REPLAY_IF_FASTER, 0), (exported.REPLAY_ALWAYS, 1):
        results = awkward.run(habits, boards.warm_runs_in_c, chain, RUNS[:3], options | {"replay": replay}, in_c=True)
        assert results[-1][1]["replays"] == replays


def test_the_queue_can_be_bounded(chain):
    results = awkward.run(awkward.PIXEL, boards.warm_runs_in_c, chain, RUNS[:4], {"max_queued": 2}, in_c=True)
    assert_right(results)
    assert [results[-1][1][name] for name in ("launches", "replays", "finishes")] == [6, 0, 3 + 1]


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["pixel", "adreno", "intel", "pocl"])
def test_a_warm_run_of_mobilenet_makes_five_calls(driver, tmp_path):
    """The boards' drivers choose to replay. The two real ones are told to, since they gain little or nothing."""
    habits = awkward.BOARDS.get(driver) or awkward.counting(driver)
    options = {"replay": exported.REPLAY_ALWAYS} if habits.only_counts else {}
    target, shapes = "cpu" if habits.only_counts else habits.target, {"input": (1, 3, 224, 224)}
    exported.build(texelc.compile(model_path("mobilenetv2"), target=target, shapes=shapes, precision="fp16"), tmp_path)
    results = awkward.run(
        habits, boards.warm_runs_in_c, tmp_path, [models.feeds("mobilenetv2")] * 5, options, in_c=True
    )
    print(driver, "calls in each run:", [counts["calls"] for _, counts in results])
    assert results[-1][1]["calls"] <= 5
    np.testing.assert_array_equal(results[-1][0], results[0][0])


def test_a_warm_run_with_checks_makes_five_calls(tmp_path):
    source, feeds = boards.cnn()
    exported.build(texelc.compile(source, target="cpu", precision="fp16"), tmp_path)
    options = {"replay": exported.REPLAY_ALWAYS}
    results = awkward.run(awkward.counting("intel"), boards.warm_runs_in_c, tmp_path, [feeds] * 4, options, in_c=True)
    assert results[1][1]["calls"] > results[-1][1]["calls"] == 5
    np.testing.assert_array_equal(results[-1][0], results[0][0])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_generated_graphs_give_the_same_bits_when_replayed(each_device, seed, tmp_path):
    trial = Trial.draw(draws.Random(seed), 4000)
    model, _ = replace(trial, settings=replace(trial.settings, layouts={})).compile(each_device)
    expected = model.run(trial.graph.feeds)
    in_c = exported.Exported(exported.build(model, tmp_path), each_device, replay=exported.REPLAY_ALWAYS)
    for _ in range(4):
        exported.assert_same_bits(in_c.run(trial.graph.feeds), expected)
