"""A fixed sample of ONNX's operator cases. run.py runs them all."""

from pathlib import Path

import pytest
from conformance.run import Outcome, load_cases, run_case

PASSING = Path(__file__).with_name("sample.txt").read_text().split()
REFUSED = {
    "test_cast_FLOAT_to_FLOAT8E5M2": "float8",
    "test_identity_sequence": "only tensors",
    "test_training_dropout": "training mode",
}


@pytest.fixture(scope="module")
def cases():
    return load_cases()


def outcome_of(cases, name):
    if name not in cases:
        pytest.skip("this version of onnx lacks the case")
    return run_case(cases[name])


@pytest.mark.parametrize("name", PASSING)
def test_passes(cases, name):
    assert outcome_of(cases, name) == Outcome("passed")


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_with_a_reason(cases, name):
    outcome = outcome_of(cases, name)
    assert outcome.verdict == "refused" and REFUSED[name] in outcome.detail
