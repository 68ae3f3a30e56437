"""Compiles and runs one graph, judges the result, and reduces a failure to its core."""

import random
import tempfile
import traceback
import warnings
from dataclasses import dataclass, field, replace

import numpy as np
from onnx.reference import ReferenceEvaluator

import texelc
from support.generator.graph import Graph
from support.generator.graphs import random_graph
from support.generator.settings import RandomCompiler, Settings, random_settings
from support.generator.sizes import open_request, resized_graphs, sequence_of
from texelc.plans.catalogue import Catalogue
from texelc.runtime.format.request import NeedsValue
from texelc.runtime.model import Model
from texelc.runtime.plan_set import PlanSet
from texelc.runtime.sizes.dim import NotGeneral

RIGHT, DISPUTED, WRONG, CRASH = "right", "right by onnx.reference only", "wrong", "crash"
_COUNTING = {"Compress", "NonZero", "Unique", "NonMaxSuppression", "Loop"}
"""NaN would change the sizes of their results, and the rest of the graph is valid only at those drawn."""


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
        model = Model(Catalogue(compiler.signature, compiler, declared=self._layouts), device)
        model.specialise(self.graph.feeds)
        return model, compiler

    def _compile_open(self, device):
        """The model of one general plan, and its compiler. It is None if the graph can have no such plan."""
        compiler = RandomCompiler(self.graph.model(is_open=True), device, self.settings)
        is_wide = self.settings.bounds == "wide"
        request = open_request(random.Random(self.settings.sizes), self.graph, self._layouts, is_wide)
        try:
            catalogue = PlanSet(compiler.signature, [compiler.specialise(request)])
        except (NotGeneral, NeedsValue, texelc.ModelError):
            return None
        is_served = catalogue.entries[0].accepts({name: x.shape for name, x in self.graph.feeds.items()}, {})
        return (Model(catalogue, device), compiler) if is_served else None

    @property
    def _meets_shapes(self):
        """Tells whether the model is given no ranges, and makes its own plans for a sequence of shapes."""
        return self.settings.sizes is not None and (self.settings.bounds == "found" or self._is_counting)

    @property
    def _is_counting(self):
        return any(node.proto.op_type in _COUNTING for node in self.graph.nodes)

    @property
    def _layouts(self):
        ports = {*self.graph.feeds, *(value.name for value in self.graph.outputs if not self._is_counting)}
        return {name: layout for name, layout in self.settings.layouts.items() if name in ports}

    def compile(self, device):
        """The model and its compiler. A budget may be refused, but never exceeded."""
        if self._meets_shapes:
            compiler = RandomCompiler(self.graph.model(is_open=True), device, self.settings)
            return Model(Catalogue(compiler.signature, compiler), device), compiler
        if self.settings.sizes is not None and not self._is_counting and (compiled := self._compile_open(device)):
            return compiled
        model, compiler = self._compile(device)
        for option, stat, share in (
            ("memory_budget", "activation_bytes", self.settings.budget),
            ("weight_budget", "weight_bytes", self.settings.weight_budget),
        ):
            if share is not None and not self._is_counting:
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
        compiler = None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "the model is compiled again")
                warnings.filterwarnings("error", "values pass the range of fp16")  # None here comes near it.
                warnings.filterwarnings("error", ".*passes the self-test")
                model, compiler = self.compile(device)
                with model:
                    outcome = self._at_each_size(model, compiler, device, dirty)
        except Exception:
            outcome = Outcome(CRASH, traceback.format_exc(limit=-4))
        return replace(outcome, configs=compiler.chosen if compiler else [])

    def _at_each_size(self, model, compiler, device, dirty):
        """A model that has met several shapes must serve them all again from its artifact."""
        rng = random.Random(self.settings.sizes)
        if not self._meets_shapes:
            return self._judge_all(model, [self.graph, *resized_graphs(rng, self.graph, compiler.program.plan)], dirty)
        graphs = [self.graph, *sequence_of(rng, self.graph)]
        if (outcome := self._judge_all(model, graphs, dirty)).failed:
            return outcome
        with tempfile.TemporaryDirectory() as folder:
            model.save(file := f"{folder}/model.texelc")
            with texelc.load(file, device) as loaded:
                return self._judge_all(loaded, graphs, dirty=False)

    def _judge_all(self, model, graphs, dirty):
        for graph in graphs:
            if (outcome := replace(self, graph=graph)._judge(model, dirty)).failed:
                break
        return outcome

    def _judge(self, model, dirty):
        feeds = self.graph.feeds
        if dirty and not self._is_counting:
            model.run({k: np.full_like(x, np.nan) if x.dtype.kind == "f" else x for k, x in feeds.items()})
        actual, tolerances = model.run(feeds), self.graph.tolerances(self.settings.precision)
        difference = _difference({value.name: value.array for value in self.graph.outputs}, actual, tolerances)
        if difference is None:
            return Outcome(RIGHT)
        detail = f"{difference}, for inputs of {[x.shape for x in feeds.values()]} in {model.stats()['ranges']}"
        return Outcome(DISPUTED if self._second_opinion(actual, tolerances) else WRONG, detail)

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
