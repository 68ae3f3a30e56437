"""Times texelc.matmul against torch.bmm on a GPU, or numpy on a CPU, with the data in place.

    python benchmarks/matmul.py [--tuning FILE] [--precision fp16] [--kinds large]

A ratio is texelc's median time over the peer's, so lower is better. The exit status is 1 if anything failed.
"""

import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import checks
import numpy as np
import pyopencl as cl
import pyopencl.array
import race
from race import Contender

import texelc


class Shape(NamedTuple):
    """`batch` products of an m × k matrix and a k × n one."""

    kind: str
    batch: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.batch} x ({self.m}x{self.k} @ {self.k}x{self.n})"


SHAPES = [
    Shape("tiny", 65536, 4, 4, 4),
    Shape("tiny", 16384, 8, 8, 8),
    Shape("tiny", 4096, 16, 16, 16),
    Shape("attention", 384, 128, 128, 32),
    Shape("attention", 384, 128, 32, 128),
    Shape("attention", 96, 512, 512, 64),
    Shape("skinny", 1, 1, 4096, 4096),
    Shape("skinny", 1, 16384, 16, 1024),
    Shape("skinny", 1, 64, 64, 65536),
    Shape("prime", 61, 67, 71, 73),
    Shape("prime", 7, 509, 257, 127),
    Shape("prime", 1, 1021, 1031, 1033),
    Shape("large", 8, 1024, 1024, 1024),
    Shape("large", 1, 4096, 4096, 4096),
]
# On a GPU both sides queue this many products before they wait, or waiting would outweigh the small ones.
GPU_BURST = 10


def burst(product: Callable[[], object], wait: Callable[[], object], count: int) -> None:
    for _ in range(count):
        product()
    wait()


def with_texelc(a: np.ndarray, b: np.ndarray, count: int, queue: cl.CommandQueue, tuning: str | None) -> Contender:
    left, right = cl.array.to_device(queue, a), cl.array.to_device(queue, b)
    out = cl.array.to_device(queue, np.zeros((*a.shape[:2], b.shape[2]), a.dtype))
    product = partial(texelc.matmul, left, right, out=out, tuning=tuning)
    return Contender(partial(burst, product, queue.finish, count), lambda: [product().get()])


def with_torch(a: np.ndarray, b: np.ndarray, count: int) -> Contender:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    left, right = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
    product = partial(torch.bmm, left, right, out=left.new_zeros((*a.shape[:2], b.shape[2])))
    return Contender(partial(burst, product, torch.cuda.synchronize, count), lambda: [product().cpu().numpy()])


def with_numpy(a: np.ndarray, b: np.ndarray, count: int) -> Contender:
    product = partial(np.matmul, a, b, out=np.zeros((*a.shape[:2], b.shape[2]), a.dtype))
    return Contender(partial(burst, product, lambda: None, count), lambda: [product()])


def measure(
    shape: Shape, queue: cl.CommandQueue, tuning: str | None, seconds: float, precision: str
) -> dict[str, race.Result]:
    """texelc's result, then the peer's, with times for one product."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal((shape.batch, shape.m, shape.k), np.float32).astype(f"float{precision[2:]}")
    b = rng.standard_normal((shape.batch, shape.k, shape.n), np.float32).astype(a.dtype)
    on_cpu = race.is_cpu(queue.device)
    name, peer, count = ("numpy", with_numpy, 1) if on_cpu else ("torch.bmm", with_torch, GPU_BURST)
    results = race.race(
        {"texelc": partial(with_texelc, a, b, count, queue, tuning), name: partial(peer, a, b, count)},
        partial(checks.relative_error, expected=[a.astype(np.float64) @ b.astype(np.float64)]),
        lambda _: checks.TOLERANCES[precision],
        seconds,
    )
    for result in results.values():
        if result.milliseconds:
            result.milliseconds /= count
    return results


def summary(shape: Shape, name: str, result: race.Result) -> str:
    if result.failure or not result.milliseconds:
        return f"{name} FAILED ({result.failure})"
    gflops = 2e-6 * shape.batch * shape.m * shape.n * shape.k / result.milliseconds
    return f"{name} {result.milliseconds:9.4f} ms {gflops:6.0f} GFLOP/s"


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("--tuning", metavar="FILE", help="tuning records")
    parser.add_argument("--precision", default="fp32", choices=list(checks.TOLERANCES))
    parser.add_argument("--kinds", nargs="+", choices=sorted({each.kind for each in SHAPES}), help="default: all")
    arguments = race.parse_arguments(parser)
    shapes = [each for each in SHAPES if each.kind in (arguments.kinds or [each.kind])]
    print(race.describe(arguments.device), flush=True)
    context = cl.Context([arguments.device])
    queue = cl.CommandQueue(context)
    rows, ratios = [], {}
    for shape in shapes:
        results = measure(shape, queue, arguments.tuning, arguments.seconds, arguments.precision)
        ours, peer = results.values()
        columns = [f"{shape.kind:9} {shape!s:29}", *(summary(shape, *item) for item in results.items())]
        if ratio := ours.over(peer):
            ratios[shape] = ratio
            columns.append(f"{ratio:.2f}x")
        print("   ".join(columns), flush=True)
        rows.append(shape._asdict() | {name: asdict(r) for name, r in results.items()} | {"ratio": ratio})
        race.save(arguments.json, arguments.device, results=rows)
    if ratios:
        mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
        print(f"\n{len(ratios)} of {len(shapes)} shapes: geometric mean {mean:.2f}x")
        print(f"worst: {ratios[worst]:.2f}x at {worst}")
        race.save(arguments.json, arguments.device, results=rows, geometric_mean=mean, worst=ratios[worst])
    return int(len(ratios) < len(shapes))


if __name__ == "__main__":
    race.exit_with(main)
