"""Runs every schedule that applies to a few ragged problems, and prints the name of each that it ran.

test_oclgrind.py starts this, since the simulator reads its options as it loads and reports on standard error.
"""

import itertools
import random
import re
import sys
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pyopencl as cl
from support.generator.builder import Builder
from support.generator.settings import RandomCompiler, Settings
from support.generator.trial import RIGHT, Trial
from support.onnx_graphs import parsed, reference, single
from support.onnx_graphs import random as floats

import texelc
from texelc.plans.catalogue import Catalogue
from texelc.runtime.build import programs
from texelc.runtime.model import Model
from texelc.runtime.opencl import devices


def inverted_block(b):
    wide = b.op("Conv", b.input([1, 5, 5, 7]), b.number(np.full([10, 5, 1, 1], 0.2)))
    mixed = b.op("Conv", wide, b.positive([10, 1, 3, 3]), pads=[1] * 4, group=10)
    return b.op("Conv", mixed, b.number(np.full([6, 10, 1, 1], 0.1)))


PROBLEMS = {
    "conv": lambda b: b.op("Conv", b.input([1, 6, 5, 7]), b.positive([10, 6, 3, 3]), pads=[1] * 4, strides=[2, 1]),
    "winograd": lambda b: b.op("Conv", b.input([1, 8, 5, 5]), b.positive([8, 8, 3, 3]), pads=[1] * 4),
    "matmul": lambda b: b.op("MatMul", b.input([19, 37]), b.input([37, 21])),
    "depthwise": lambda b: b.op("Conv", b.input([1, 5, 6, 7]), b.positive([5, 1, 3, 3]), pads=[1] * 4, group=5),
    "softmax": lambda b: b.op("Softmax", b.input([3, 70])),
    "reduce": lambda b: b.op("ReduceSum", b.input([70, 6]), b.parameter([0])),
    "attention": lambda b: b.op("Attention", *(b.input([1, 2, length, 8]) for length in (5, 19, 19))),
    "scatter": lambda b: b.op(
        "ScatterElements", b.input([5, 3]), b.ints([4, 3], 0, 4), b.input([4, 3]), reduction="add"
    ),
    "one row": lambda b: b.op("MatMul", b.input([2, 37]), b.positive([37, 21])),
    "packed": lambda b: b.op(
        "MatMul", b.input([3, 72]), b.op("DequantizeLinear", b.codes([72, 19]), b.positive([19]), axis=1)
    ),
    "top": lambda b: b.op("TopK", b.input([1, 1700], exact=True), b.parameter([150]), results=2, stepwise=True)[0],
    "long norm": lambda b: b.op("Softmax", b.input([1, 16390])),
    "suppress": lambda b: b.op(
        "NonMaxSuppression",
        *(b.input(shape, exact=True) for shape in ([1, 19, 4], [1, 2, 19])),
        b.parameter([5]),
        b.parameter([0.2123], np.float32),
        stepwise=True,
    ),
    "recurrent": lambda b: b.op(
        "GRU", b.input([3, 2, 4]), b.weight([1, 27, 4]), b.weight([1, 27, 9], 9), hidden_size=9
    ),
    "transpose": lambda b: b.op("Transpose", b.input([9, 6])),
    "layers": inverted_block,
}


def lane_by_lane(source):
    """Spells `(float4)(a, b)` as `(float4)(a.s0, a.s1, b.s0, b.s1)`. Oclgrind's check of unset values crashes on it."""

    def spelled_out(join):
        lanes = (f"{half}.s{lane:x}" for half in join.group(3, 4) for lane in range(int(join[2]) // 2))
        return f"({join[1]}{join[2]})({', '.join(lanes)})"

    return re.sub(r"\(([a-z]+)(4|8|16)\)\((v\d+), (v\d+)\)", spelled_out, source)


def trials(problem, device, shape, memory, seeds):
    builder = Builder(random.Random(0), 20000)
    result = problem(builder)
    graph = builder.graph()
    floats = [result.name, *(name for name, array in graph.feeds.items() if array.dtype.kind == "f")]
    layouts = dict.fromkeys(floats, texelc.Texture()) if memory == "texture" else {}
    _, compiler = Trial(graph, Settings(shape, memory, layouts=layouts, configs=0)).compile(device)
    # The generic schedule applies to everything, and is the slowest to simulate.
    for name, seed in itertools.product(sorted(compiler.applicable - {"map"}) or ["map"], seeds):
        yield Trial(graph, Settings(shape, memory, layouts=layouts, configs=seed, schedule=name))


def append_to_a_cache(device, shape):
    source = parsed(
        """g (float[1, 3, n, 7] x, float[1, 3, p, 7] past) => (y, float[1, 3, q, 7] present) {
            present = Concat<axis = 2>(past, x)
            turned = Transpose<perm = [0, 1, 3, 2]>(present)
            scores = MatMul(x, turned)
            weights = Softmax(scores)
            y = MatMul(weights, present)
        }"""
    )
    compiler, x = (
        RandomCompiler(source, device, Settings(shape, schedule="write-rows"), state="auto"),
        np.ones((1, 3, 5, 7), np.float32),
    )
    model = Model(Catalogue(compiler.signature, compiler), device)
    alone, states = model.new_state(), [model.new_state(), model.new_state()]
    for _ in range(2):  # No state moves, since Oclgrind calls a copied buffer uninitialised.
        for result in model.run({"x": x}, alone), *model.run_batch([{"x": x}] * 2, states):
            np.testing.assert_allclose(result["y"], x, rtol=1e-6)
        states[0].truncate(2)
    print(*compiler.applicable & {"write-rows", "write-lines"}, sep="\n", flush=True)


def mix_experts(device, shape):
    """Seven tokens each take two of three experts, so tiles are ragged."""
    x, logits, first, second = floats(7, 8), floats(7, 3), floats(3, 16, 8), floats(3, 8, 16)
    codes = [(each * 30).astype(np.int8).view(np.uint8) ^ 128 for each in (first, second)]
    packed = codes[0], floats(3, 16), None, codes[1], floats(3, 8)
    for source, feeds in (
        single("com.microsoft.MoE", x, logits, first, None, second, fed=2, k=2),
        single("com.microsoft.QMoE", x, logits, *packed, fed=2, k=2, expert_weight_bits=8),
    ):
        compiler = RandomCompiler(source, device, Settings(shape, schedule="map"))
        (expected,) = reference(source, feeds)
        (result,) = Model(Catalogue(compiler.signature, compiler), device).run(feeds).values()
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
        print(*(each["schedule"] for each in compiler.chosen if "experts" in each["schedule"]), sep="\n", flush=True)


def fill_by_writing(queue, memory, pattern, offset, size):
    """Oclgrind calls a filled buffer uninitialised, even where a kernel has written since.

    It also remembers only the host's last write to a buffer, so a fill of one part writes the rest again.
    """
    cl.enqueue_copy(queue, whole := np.empty(memory.size, np.uint8), memory)
    whole[offset : offset + size] = np.resize(pattern, size // pattern.nbytes).view(np.uint8)
    return cl.enqueue_copy(queue, memory, whole)


class LastingBuffer(cl.Buffer):
    """It is never freed. Oclgrind would apply its record of the written bytes to the next buffer at that address."""

    made: ClassVar[list] = []

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.made.append(self)


def main(shape, memory, *seeds):
    device, build = devices.select("oclgrind").device, programs.build
    programs.build = lambda context, on, kernel: build(context, on, replace(kernel, source=lane_by_lane(kernel.source)))
    cl.enqueue_fill_buffer, cl.Buffer = fill_by_writing, LastingBuffer
    append_to_a_cache(device, shape)
    mix_experts(device, shape)
    for name, problem in PROBLEMS.items():
        if (name, shape, memory) == ("top", "cpu8", "buffer"):
            continue  # Oclgrind calls any comparison of long vectors uninitialised. The run with textures covers it.
        for trial in trials(problem, device, shape, memory, [None if s == "default" else int(s) for s in seeds]):
            outcome = trial.run(device, dirty=memory == "texture")
            print(trial.settings.schedule, flush=True)
            print("# after", trial.describe(outcome).replace("\n", "\n# "), file=sys.stderr, flush=True)
            if outcome.verdict != RIGHT:
                sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
