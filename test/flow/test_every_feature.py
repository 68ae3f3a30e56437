"""Each feature works with open sizes, with control flow, with a random op and with state, in Python and in C."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import pyopencl as cl
import pytest
from support.counting import counting
from support.exported import Exported, Failure, build
from support.memory import dirty_memory
from support.onnx_graphs import parsed, random, reference

import texelc
from texelc.compiler.passes.regions import fuse_layers
from texelc.runtime.format import steps
from texelc.runtime.format.files import artifact
from texelc.runtime.format.plan import Upload
from texelc.tools import cli, opt, translate

WEIGHTS = {
    "grow": random(48, 8, 1, 1) / 3,
    "mix": random(48, 1, 3, 3) / 3,
    "shrink": random(8, 48, 1, 1) / 7,
    "first": random(24, 8, 3, 3) / 8,
    "second": random(8, 24, 3, 3, seed=1) / 14,
    "zero": np.float32(0),
    "turns": np.int64(3),
}
BLOCK = """
    a = Conv(IN, grow)  b = Relu(a)  c = Conv<group = 48, pads = [1, 1, 1, 1]>(b, mix)  d = Conv(c, shrink)
    e = Conv<pads = [1, 1, 1, 1]>(d, first)  f = Relu(e)  g = Conv<pads = [1, 1, 1, 1]>(f, second)
"""
KEPT = """
    means = ReduceMean<keepdims = 0>(x, inner)  is_bright = Greater(means, zero)
    kept = Compress<axis = 0>(x, is_bright)
"""
REPEATED = """
    pooled = ReduceMax<keepdims = 0>(g, plane)  total = ReduceSum<keepdims = 0>(pooled)  rises = Greater(total, zero)
    signed = If(rises) <then_branch = p () => (up) { up = Sin(pooled) },
        else_branch = q () => (down) { down = Cos(pooled) }>
    y, sums = Loop(turns, rises, signed) <body = r (int64 turn, bool go, float[?, 8] old) => (again, new, sum) {
        new = Tanh(old)  sum = ReduceSum<keepdims = 0>(new)  again = Less(sum, many)
    }>
"""


@dataclass(frozen=True)
class Kind:
    source: onnx.ModelProto
    shapes: dict
    runs: tuple
    options: dict = field(default_factory=dict)

    @property
    def flags(self):
        sides = (f"{n.start}..{n[-1]}" if isinstance(n, range) else str(n) for n in self.shapes["x"])
        return [f"--shape=x={'x'.join(sides)}", *(["--state=past=present"] if self.options else [])]

    def compile(self, device, **options):
        return texelc.compile(self.source, device, shapes=self.shapes, **self.options, **options)

    def check(self, run):
        """Compares some runs with onnxruntime's, which is given its own state."""
        past = {"past": np.zeros((0, 8), np.float32)} if self.options else {}
        for x in self.runs:
            expected, actual = reference(self.source, {"x": x} | past), list(run({"x": x}).values())
            past = past and {"past": expected.pop()}
            for each, wanted in zip(actual, expected, strict=True):
                np.testing.assert_allclose(each, wanted, rtol=0, atol=2e-5 * max(1, np.abs(wanted).max(initial=0)))


def pictures(*means):
    return random(len(means), 8, 48, 20) + np.float32(means).reshape(-1, 1, 1, 1)


def model_of(heading, body):
    return parsed(f"{heading} {{ {body} }}", **WEIGHTS, inner=[1, 2, 3], plane=[2, 3], rows=[0], many=np.float32(99))


KINDS = {
    "open sizes": Kind(
        model_of("g (float[n, 8, h, w] x) => (g)", BLOCK.replace("IN", "x")),
        {"x": (range(1, 3), 8, range(1, 49), range(1, 21))},
        (random(2, 8, 48, 20), random(1, 8, 1, 1), random(1, 8, 29, 7), random(2, 8, 6, 19)),
    ),
    "control flow": Kind(
        model_of("g (float[2, 8, 48, 20] x) => (y, sums)", KEPT + BLOCK.replace("IN", "kept") + REPEATED),
        {"x": (2, 8, 48, 20)},
        (pictures(1, 1), pictures(-1, 1)),
    ),
    "random op": Kind(
        model_of(
            "g (float[2, 8, 48, 20] x) => (y)",
            BLOCK.replace("IN", "x") + "noise = RandomUniformLike(g)  none = Floor(noise)  y = Add(g, none)",
        ),
        {"x": (2, 8, 48, 20)},
        (pictures(0, 0), pictures(1, 0)),
    ),
    "state": Kind(
        model_of(
            "g (float[2, 8, 48, 20] x, float[p, 8] past) => (y, float[q, 8] present)",
            BLOCK.replace("IN", "x") + "new = ReduceMax<keepdims = 0>(g, plane)  present = Concat<axis = 0>(past, new)"
            "  y = ReduceMean(present, rows)",
        ),
        {"x": (2, 8, 48, 20)},
        (pictures(0, 0), pictures(1, 0), pictures(0, 2)),
        {"state": {"past": "present"}},
    ),
}
INNER_BYTES = 2 * 48 * 48 * 20 * 4
"""One tensor inside the first block takes so much, and one inside the second half of that."""
BUDGET = INNER_BYTES // 2


def runner(model):
    state = model.new_state() if model.has_state else None
    return lambda feeds: model.run(feeds, state)


def plan_of(model):
    model.save("model.texelc")
    return artifact.read("model.texelc").programs[0].plan


def check_both(kind, model, device):
    """Returns the most memory that temporaries took in Python."""
    with dirty_memory():
        run, peaks = runner(model), []
        kind.check(lambda feeds: (run(feeds), peaks.append(model.stats()["activation_bytes"]))[0])
    exported = Exported(build(model, Path.cwd()), device)
    state = exported.new_state() if model.has_state else None
    kind.check(lambda feeds: exported.run(feeds, state))
    return max(peaks)


def runs_of_layers(kind, device):
    model = kind.compile(device)
    assert check_both(kind, model, device) < INNER_BYTES
    assert "layers" in {kernel.name for leaf in steps.leaves_of(plan_of(model)) for kernel in leaf.kernels}


def least_memory(kind, device):
    assert check_both(kind, kind.compile(device, optimize="size"), device) < INNER_BYTES / 2.5


def memory_budget(kind, device):
    assert check_both(kind, kind.compile(device, memory_budget=BUDGET), device) <= BUDGET
    with pytest.raises(texelc.OptionError, match="memory_budget of 1 KiB is too small"):
        runner(kind.compile(device, memory_budget=1024))({"x": kind.runs[0]})


def weight_budget(kind, device):
    model = kind.compile(device, weight_budget=12_000)
    with counting() as calls:
        check_both(kind, model, device)
    assert calls.allocated(constant=True) <= model.stats()["weight_bytes"] <= 12_000
    assert any(isinstance(step, Upload) for leaf in steps.leaves_of(plan_of(model)) for step in leaf.steps)


def ir_tools(kind, device):
    imported = ["--import-onnx", "model.onnx", "--weights=w.npz", "--target=desktop-gpu", *kind.flags, "-o", "a.mlir"]
    assert translate.main(imported) == opt.main(["a.mlir", "--all", "-o", "b.mlir"]) == 0
    assert translate.main(["--emit-artifact", "b.mlir", "--weights=w.npz", "-o", "piped.texelc"]) == 0
    assert not steps.is_leaf(plan_of(kind.compile(None, target="desktop-gpu")))
    assert Path("piped.texelc").read_bytes() == Path("model.texelc").read_bytes()


def report(kind, device):
    assert cli.main(["report", "model.onnx", "--input=x=x.npy", "--runs=1"]) == 0
    page = Path("model.html").read_text()
    assert (
        "layers" in page
        and "in kernels" in page
        and ("In a branch or a loop" in page) == (kind is KINDS["control flow"])
    )


def compare(kind, device):
    assert cli.main(["compare", "model.onnx", "--input=x=x.npy", "--all"]) == 0


def tuning(kind, device):
    seconds = 1.5 if device.type & cl.device_type.CPU else 12  # A GPU's driver takes seconds to open in each child.
    texelc.tune(kind.source, "model.tuning", seconds, device=device, shapes=kind.shapes, **kind.options)
    families = {
        json.loads(line)["problem"]["family"].split()[0] for line in Path("model.tuning").read_text().splitlines()[1:]
    }
    assert "model" in families and len(families) > 1
    kind.check(runner(kind.compile(device, tuning="model.tuning")))


def bind(kind, device):
    model = kind.compile(device)
    state = model.new_state() if model.has_state else None
    bindings = {}

    def run(feeds):
        if (shape := feeds["x"].shape) not in bindings:
            x, y = np.empty(shape, np.float32), np.empty((1, 8) if state else shape, np.float32)
            bindings[shape] = x, y, model.bind({"x": x}, {model.outputs[0].name: y}, state=state)
        x, y, binding = bindings[shape]
        x[...] = feeds["x"]
        binding.run().wait()
        return {"y": y}

    kind.check(run)


FEATURES = runs_of_layers, least_memory, memory_budget, weight_budget, ir_tools, report, compare, tuning, bind
REFUSED = {(report, "state"), (compare, "state"), (bind, "control flow")}
"""These tools take a decoder with its past as an input. A bound output needs a shape that no data decide."""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fuse_layers, "MARGIN", 1e3)  # Layers are joined whatever the device.


@pytest.mark.parametrize(
    ("feature", "name"), [(feature, name) for feature in FEATURES for name in KINDS if (feature, name) not in REFUSED]
)
def test_a_feature_works_with(device, feature, name):
    onnx.save((kind := KINDS[name]).source, "model.onnx")
    np.save("x.npy", kind.runs[0])
    feature(kind, device)


def test_both_sides_of_a_comparison_see_the_same_noise():
    onnx.save(parsed("g (float[2, 8] x) => (y) { noise = RandomNormalLike(x)  y = Add(x, noise) }"), "model.onnx")
    assert cli.main(["compare", "model.onnx"]) == 0


def test_the_state_keeps_to_the_budget_in_c(device):
    source = parsed(
        "g (float[n, 64] x, float[p, 64] past) => (y, float[q, 64] present) "
        "{ present = Concat<axis = 0>(past, x)  y = ReduceSum(present) }"
    )
    model = texelc.compile(source, device, shapes={"x": (50, 64)}, state="auto", memory_budget=40_000)
    exported, x = Exported(build(model, Path.cwd()), device), np.ones((50, 64), np.float32)
    state = exported.new_state()
    assert [exported.run({"x": x}, state)["y"].item() for _ in range(3)] == [3200, 6400, 9600]
    with pytest.raises(Failure, match="needs 51200 bytes for this run, and memory_budget leaves it"):
        exported.run({"x": x}, state)
    assert exported.library.m_state_rows(state) == 150


def test_a_bound_run_that_fails_leaves_the_state_as_it_was(device):
    source = parsed(
        "g (int64[1] at, float[p, 4] past) => (y, float[q, 4] present) "
        "{ row = Gather(table, at)  present = Concat<axis = 0>(past, row)  y = ReduceSum(present) }",
        table=np.ones((3, 4), np.float32),
    )
    model = texelc.compile(source, device, state="auto")
    at, y, state = np.zeros(1, np.int64), np.empty((1, 1), np.float32), model.new_state()
    binding = model.bind({"at": at}, {"y": y}, state=state)
    binding.run().wait()
    at[0] = 7
    with pytest.raises(texelc.InputError, match="7"):
        binding.run()
    at[0] = 1
    binding.run().wait()
    assert (state.length, y.item(), model.run({"at": at}, state)["y"].item()) == (2, 8, 12)
