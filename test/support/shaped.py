"""Runs a model on this machine's device, compiled as for a device of another shape."""

from support.generator.settings import RandomCompiler, Settings
from texelc.plans.catalogue import Catalogue
from texelc.runtime.model import Model

SHAPES = ("cpu8", "desktop", "mobile")


def run_shaped(device, model, feeds, shape, **settings):
    """Returns the outputs in order. The keywords are fields of the generator's `Settings`."""
    compiler = RandomCompiler(model, device, Settings(shape, **settings))
    with Model(Catalogue(compiler.signature, compiler), device) as compiled:
        outputs = list(compiled.run(feeds).values())
    assert settings.get("schedule") in {None, *(config["schedule"] for config in compiler.chosen)}
    return outputs
