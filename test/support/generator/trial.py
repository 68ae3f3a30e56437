"""Compiles and runs one graph, judges the result, and reduces a failure to its core."""

import traceback
from dataclasses import dataclass, field, replace

import numpy as np
from onnx.reference import ReferenceEvaluator

import texelc
from support.generator.graph import Graph
from support.generator.graphs import random_graph
from support.generator.settings import RandomCompiler, Settings, random_settings
from texelc.runtime.catalogue import Catalogue
from texelc.runtime.model import Model

RIGHT, DISPUTED, WRONG, CRASH = "right", "right by onnx.reference only", "wrong", "crash"


@dataclass(frozen=True)
class Outcome:
    verdict: str
    detail: str = ""
    configs: list = field(default_factory=list)

    @property
    def failed(self):
        return self.verdict in (WRONG, CRASH)


def _difference(expected, actual, tolerances):
    """How the first output that is out of tolerance differs."""
    for name, wanted in expected.items():
        found = actual[name]
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        wrong = ~(np.abs(found - wanted) <= tolerances[name]) if tolerances[name] else found != wanted
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return (
                f"{name}{list(at)} is {found[at]}, not {wanted[at]} ± {tolerances[name]:.2g}; "
                f"{wrong.sum()} of {wrong.size} elements are wrong"
            )
    return None


@dataclass(frozen=True)
class Trial:
    graph: Graph
    settings: Settings

    @staticmethod
    def draw(rng, limit=None):
        graph = random_graph(rng, limit)
        return Trial(graph, random_settings(rng, graph))

    def _compile(self, device, **budgets):
        compiler = RandomCompiler(self.graph.model(), device, self.settings, **budgets)
        ports = {*self.graph.feeds, *(value.name for value in self.graph.outputs)}
        layouts = {name: layout for name, layout in self.settings.layouts.items() if name in ports}
        model = Model(Catalogue(compiler.signature, compiler, declared=layouts), device)
        model.specialise(self.graph.feeds)
        return model, compiler

    def compile(self, device):
        """The model and its compiler. A budget may be refused, but never exceeded."""
        model, compiler = self._compile(device)
        for option, stat, share in (
            ("memory_budget", "activation_bytes", self.settings.budget),
            ("weight_budget", "weight_bytes", self.settings.weight_budget),
        ):
            if share is not None:
                budget = int(share * model.stats()[stat])
                try:
                    model, compiler = self._compile(device, **{option: budget})
                except texelc.OptionError as error:
                    assert option in str(error), error
                else:
                    assert model.stats()[stat] <= budget, f"{stat} is {model.stats()[stat]}, over {budget}"
                    break
        return model, compiler

    def run(self, device, dirty=True):
        """With `dirty`, a first run on NaN leaves it in all memory, where a stray read then finds it."""
        feeds, chosen = self.graph.feeds, []
        try:
            model, compiler = self.compile(device)
            chosen = compiler.chosen
            with model:
                if dirty:
                    model.run({k: np.full_like(x, np.nan) if x.dtype.kind == "f" else x for k, x in feeds.items()})
                actual = model.run(feeds)
        except Exception:
            return Outcome(CRASH, traceback.format_exc(limit=-4), chosen)
        tolerances = self.graph.tolerances(self.settings.precision)
        difference = _difference({value.name: value.array for value in self.graph.outputs}, actual, tolerances)
        if difference is None:
            return Outcome(RIGHT, "", chosen)
        return Outcome(DISPUTED if self._second_opinion(actual, tolerances) else WRONG, difference, chosen)

    def _second_opinion(self, actual, tolerances):
        """Whether ONNX's own evaluator sides with texelc against onnxruntime."""
        try:
            results = ReferenceEvaluator(self.graph.model()).run(None, self.graph.feeds)
        except Exception:  # It fails in many ways on valid models.
            return False
        return _difference(dict(zip(actual, map(np.asarray, results), strict=True)), actual, tolerances) is None

    def reduced(self, device, verdict):
        """A trial with the same verdict, less each node and setting that does not matter to it."""
        trial = self
        for node in reversed(self.graph.nodes):
            smaller = replace(trial, graph=trial.graph.without(node))
            trial = smaller if smaller.graph.nodes and smaller.run(device).verdict == verdict else trial
        for name in self.settings.changes():
            smaller = replace(trial, settings=trial.settings.without(name))
            trial = smaller if smaller.run(device).verdict == verdict else trial
        return trial

    def describe(self, outcome):
        configs = "".join(f"\n  {config}" for config in outcome.configs)
        return f"{self.graph}\nsettings: {self.settings.changes()}{configs}\n{outcome.verdict}: {outcome.detail}"
