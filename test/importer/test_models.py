"""Real models against onnxruntime. `TEXELC_ALL_MODELS=1` runs all of them, which takes minutes."""

import os

import checks
import models
import pytest

import texelc

QUICK = ["classic-squeezenet"]
ALL = [*models.CLASSIC, *models.EXPORTED, "minilm-quantized"]


@pytest.mark.parametrize("name", ALL if os.environ.get("TEXELC_ALL_MODELS") else QUICK)
def test_matches_onnxruntime(name):
    try:
        path, feeds = models.path(name), models.feeds(name)
    except models.Unavailable as reason:
        pytest.skip(str(reason))
    with texelc.compile(path) as model:
        outputs = list(model.run(feeds).values())
    expected = checks.reference(path, feeds)
    if name.endswith("quantized"):
        assert checks.cosine_distance(outputs, expected) <= checks.COSINE_TOLERANCE
    else:
        assert checks.relative_error(outputs, expected) <= checks.TOLERANCES["fp32"]
