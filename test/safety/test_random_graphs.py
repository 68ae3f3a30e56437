"""The quick run of the graph generator. fuzz.py is the long one."""

import random

import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies
from support import drivers, matrix_units
from support.generator.builder import Builder
from support.generator.graphs import FAMILIES, graph_of
from support.generator.settings import RandomCompiler, Settings, random_settings
from support.generator.trial import WRONG, Trial

from texelc.runtime.format.request import Request
from texelc.runtime.model import Model

GROUPS = [list(FAMILIES)[start::12] for start in range(12)]


def check(trial, device):
    outcome = trial.run(device)
    if outcome.failed:
        trial = trial.reduced(device, outcome.verdict)
        pytest.fail(trial.describe(trial.run(device)), pytrace=False)


# `Trial.reduced` shrinks a failure in far fewer compilations than Hypothesis would.
@drivers.pocl_is_slow
@settings(max_examples=8, derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck)
@given(strategies.randoms(use_true_random=True).map(Trial.draw))
def test_random_graphs(each_device, trial):
    check(trial, each_device)


@pytest.mark.parametrize("names", GROUPS, ids="-".join)
def test_every_family(device, names):
    rng = random.Random(str(names))
    graph = graph_of(rng, names, 1000)
    check(Trial(graph, random_settings(rng, graph)), device)


@pytest.mark.parametrize("unit", matrix_units.TARGETS)
def test_every_matrix_unit(unit):
    """It takes the first graph in which the unit serves a kernel."""
    device = matrix_units.device()
    for seed in range(100):
        rng = random.Random(f"{unit} {seed}")
        graph = graph_of(rng, rng.choices(["conv", "residual_block", "matmul", "spelled_out_attention"], k=2), 4000)
        chosen = Settings(precision="fp16", configs=seed, unit=unit)
        compiler = RandomCompiler(graph.model(), device, chosen)
        compiler.specialise(Request({name: array.shape for name, array in graph.feeds.items()}))
        if any(each["schedule"].endswith(unit) for each in compiler.chosen):
            return check(Trial(graph, chosen), device)
    pytest.fail("no graph has a kernel for the unit")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_not_always_rejected(name):
    assert any(Builder(random.Random(seed), 4000).attempt(FAMILIES[name]) for seed in range(20))


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("fp16", 0.05)])
def test_one_slightly_wrong_element_is_noticed_and_traced_to_its_node(device, precision, error, monkeypatch):
    b, run = Builder(random.Random(0), 1000), Model.run
    y = b.op("Tanh", b.op("MatMul", b.op("Neg", b.input([5, 8])), b.weight([8, 6], 8)))

    def faulty(model, feeds):
        outputs = run(model, feeds)
        if y.name in outputs:
            outputs[y.name][3, 2] += error
        return outputs

    monkeypatch.setattr(Model, "run", faulty)
    trial = Trial(b.graph(), Settings(precision=precision))
    outcome = trial.run(device)
    assert outcome.verdict == WRONG and "[3, 2]" in outcome.detail and "1 of 30" in outcome.detail
    assert [node.proto.op_type for node in trial.reduced(device, WRONG).graph.nodes] == ["Tanh"]
