"""Holds a compiled model against onnxruntime, and shows what its kernels were given."""

import checks
import models
import pytest

from texelc.compiler.driver import Compiler
from texelc.runtime.format import plan
from texelc.runtime.format.request import Request


def model_path(name):
    """Skips the test if the model cannot be had."""
    try:
        return models.path(name)
    except models.Unavailable as reason:
        pytest.skip(str(reason))


def shapes_of(feeds):
    return {name: array.shape for name, array in feeds.items()}


def assert_matches(model, source, feeds, precision="fp32"):
    error = checks.relative_error(list(model.run(feeds).values()), checks.reference(source, feeds))
    assert error <= checks.TOLERANCES[precision]


def planned(name, target, **options):
    """The plan of one of the real models at batch 1. It needs no device, and builds no kernel."""
    request = Request(shapes_of(models.feeds(name)))
    return Compiler(model_path(name), target, **options).specialise(request).plan


def is_image(argument):
    if isinstance(argument, plan.Weight):
        return argument.image is not None
    return isinstance(argument, plan.PooledImage | plan.ArenaImage)
