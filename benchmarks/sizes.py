"""Times general plans: against onnxruntime on shapes that they have not met, and against exact plans.

    python benchmarks/sizes.py unseen minilm --model rec.onnx x=1x3x48x160..640
    python benchmarks/sizes.py exact

`unseen` runs each shape once on both sides, after four others have made the general plan. `exact` races one plan for a
range against the exact plan at three sizes.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import checks
import models
import numpy as np
import onnx
import pyopencl as cl
import pyopencl.array as cl_array
import race

import texelc
from texelc.tools.common import options

Feeds = dict[str, np.ndarray]
UNSEEN = 30
RANGES = {
    "minilm": ((range(1, 9), range(1, 513)), [(1, 16), (2, 128), (8, 384)]),
    "resnet50": (
        (range(1, 9), 3, range(64, 513), range(64, 513)),
        [(1, 3, 128, 160), (1, 3, 224, 224), (4, 3, 384, 448)],
    ),
}


def _blocks(shape: list[int], rng: np.random.Generator) -> np.ndarray:
    """Returns dark strokes on a light ground, in which a text detector finds something. In plain noise it does not."""
    *outer, height, width = 1, *shape
    marks = (rng.random((height // 3 + 1, width // 3 + 1)) < 0.4).repeat(3, 0).repeat(3, 1)[:height, :width]
    is_line = np.arange(height)[:, None] % 48 < 18
    return (0.9 - 1.8 * (marks & is_line) + 0.1 * rng.random((*outer, height, width))).reshape(shape)


def seeded(model: texelc.Model, shapes: dict[str, tuple], rng: np.random.Generator) -> Feeds:
    """Draws a size for each range. Equal ranges get equal sizes, and inputs without a shape follow the others."""
    drawn: dict[range, int] = {}
    chosen = {
        name: [drawn.setdefault(n, int(rng.choice(n))) if isinstance(n, range) else n for n in shape]
        for name, shape in shapes.items()
    }
    named = {label: n for port in model.inputs for label, n in zip(port.shape, chosen.get(port.name, ()), strict=False)}
    feeds = {}
    for port in model.inputs:
        shape = chosen.get(port.name) or [n if isinstance(n, int) else named[n] for n in port.shape]
        feeds[port.name] = (_blocks(shape, rng) if "float" in port.dtype else np.ones(shape)).astype(port.dtype)
    return feeds


def timed(run: Callable[[], list[np.ndarray]]) -> tuple[float, list[np.ndarray]]:
    start = time.perf_counter()
    outputs = run()
    return time.perf_counter() - start, outputs


def unseen(file: Path, shapes: dict[str, tuple], device: cl.Device) -> None:
    model, rng = texelc.compile(file, device), np.random.default_rng(0)
    drawn = (seeded(model, shapes, rng) for _ in range(UNSEEN + 4))
    feeds = list({tuple(x.shape for x in each.values()): each for each in drawn}.values())
    ours = [timed(lambda each=each: list(model.run(each).values())) for each in feeds][4:]
    session = checks.session(file, checks.HOST_THREADS)
    theirs = [timed(partial(session.run, None, each)) for each in feeds][4:]
    error = max(checks.relative_error(own, expected) for (_, own), (_, expected) in zip(ours, theirs, strict=True))
    if not error <= 10 * checks.TOLERANCES["fp32"]:
        raise SystemExit(f"error: {file.name} is off by {error:.1e}")
    ratios = [own / peer for (own, _), (peer, _) in zip(ours, theirs, strict=True)]
    total = sum(own for own, _ in ours) / sum(peer for peer, _ in theirs)
    middle = statistics.median(ratios)
    print(f"{file.name}: {total:.2f}x over {len(ratios)} unseen shapes; median {middle:.2f}x, off by {error:.0e}")


def resident(model: texelc.Model, feeds: Feeds, like: np.ndarray) -> race.Contender:
    result = cl_array.empty(model.queue, like.shape, like.dtype)
    inputs = {name: cl_array.to_device(model.queue, x) for name, x in feeds.items()}
    binding = model.bind(inputs, {model.outputs[0].name: result})
    return race.Contender(lambda: binding.run().wait(), lambda: [result.get()], {"model": model})


def _file(name: str) -> Path:
    try:
        return models.path(name)
    except models.Unavailable:  # the same graph, where there is no network
        return models.path(f"{name}-seeded")


def against_exact(name: str, arguments: argparse.Namespace) -> Iterator[str]:
    (ranges, sizes), file, precision = RANGES[name], _file(name), arguments.precision
    source = onnx.load(file)
    for dimension, size in zip(source.graph.input[0].type.tensor_type.shape.dim, ranges, strict=True):
        if isinstance(size, range) and not dimension.dim_param:
            dimension.Clear()
    build = partial(texelc.compile, source, arguments.device, precision=precision)
    first = source.graph.input[0].name
    general = build(shapes={first: ranges})
    session = checks.session(source.SerializeToString(), checks.HOST_THREADS)
    for shape in sizes:
        feeds = (
            models.feeds(name, *shape) if len(shape) == 2 else seeded(general, {first: shape}, np.random.default_rng(0))
        )
        expected = session.run(None, feeds)
        plans = {"general": general, "exact": build(shapes={first: shape})}
        entries = {key: partial(resident, model, feeds, expected[0]) for key, model in plans.items()}
        error = partial(checks.relative_error, expected=expected)
        results = race.race(entries, error, lambda _: checks.TOLERANCES[precision], arguments.seconds)
        ratio = results["general"].over(results["exact"])
        failure = results["general"].failure or results["exact"].failure
        yield f"{name} at {shape}: " + (failure or f"{ratio:.2f}x of {results['exact'].milliseconds:.3f} ms")


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("against", choices=("unseen", "exact"))
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {' and '.join(RANGES)}")
    parser.add_argument("--model", nargs="+", action="append", default=[], metavar="FILE SHAPE", help="for `unseen`")
    parser.add_argument("--precision", default="fp32", choices=list(checks.TOLERANCES), help="for `exact`")
    arguments = race.parse_arguments(parser)
    print(race.describe(arguments.device), flush=True)
    for name in arguments.names or ([] if arguments.model else RANGES):
        if arguments.against == "exact":
            for line in against_exact(name, arguments):
                print(line, flush=True)
        else:
            shapes = {"input_ids": (1, range(4, 200))} if name == "minilm" else {"input": (range(1, 12), 3, 224, 224)}
            unseen(models.path(name), shapes, arguments.device)
    for file, *shapes in arguments.model:
        unseen(Path(file), dict(map(options.named_shape, shapes)), arguments.device)
    return 0


if __name__ == "__main__":
    race.exit_with(main)
