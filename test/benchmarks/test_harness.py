"""The benchmarks must not pass a wrong answer, nor lose one contender's result to another's failure."""

from functools import partial

import checks
import models
import numpy as np
import onnx
import pytest
import race

RIGHT = np.array([1.0, -4.0], np.float32)


def answering(output):
    return lambda: race.Contender(lambda: None, lambda: [output])


def fail():
    raise RuntimeError("no driver")


@pytest.mark.parametrize(
    ("rival", "failure"),
    [
        (fail, "no driver"),
        (lambda: race.Contender(fail, lambda: [RIGHT]), "no driver"),
        (answering(RIGHT + 0.01), "off by 2.5e-03"),
        (answering(np.array([1.0, np.nan], np.float32)), "off by nan"),
        (answering(RIGHT[None]), "shapes"),
    ],
)
def test_a_failing_contender_costs_only_its_own_result(rival, failure):
    entries = {"rival": rival, "sound": answering(RIGHT)}
    results = race.race(entries, partial(checks.relative_error, expected=[RIGHT]), lambda _: 1e-4, seconds=0)
    assert failure in results["rival"].failure
    assert (results["sound"].failure, results["sound"].error) == (None, 0)
    assert results["sound"].over(results["rival"]) is None


@pytest.mark.parametrize("name", ["mobilenetv2", "classic-squeezenet"])
def test_a_seeded_models_output_depends_on_its_input(name):
    first, second = (checks.reference(models.path(name), models.feeds(name, seed=seed)) for seed in (0, 1))
    assert checks.relative_error(first, second) > 10 * checks.TOLERANCES["fp16"]


def test_seeded_minilm_has_the_nodes_of_the_published_one():
    def nodes(name):
        return [(node.name, node.op_type) for node in onnx.load(models.path(name)).graph.node]

    try:
        published = nodes("minilm")
    except models.Unavailable as reason:
        pytest.skip(str(reason))
    assert nodes("minilm-seeded") == published


def test_a_failed_build_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXELC_MODELS_DIR", str(tmp_path))
    with pytest.raises(RuntimeError), models.writing("resnet18") as draft:
        draft.write_bytes(b"half")
        fail()
    assert not list(tmp_path.rglob("*.onnx"))
    with pytest.raises(models.Unavailable, match=r"export\.py resnet18"):
        models.path("resnet18")


def test_long_rows_of_halves_are_compared_without_overflow():
    row = np.ones(100_000, np.float16)
    assert checks.cosine_distance([row], [row]) == pytest.approx(0, abs=1e-9)
    assert checks.cosine_distance([row], [-row]) == pytest.approx(2)
