"""Compares the cost of compiling a chain of 1,000 nodes with that of 10,000.

    python benchmarks/scaling.py

Each compilation has a process of its own, and the sizes take turns. Memory is the growth of its peak.
"""

import multiprocessing
import resource
import statistics
import time

import onnx.parser

import texelc

SIZES = (1_000, 10_000)
ROUNDS = 3
OPS = ("Sin", "Neg", "Softmax", "Transpose", "Exp")


def chain(nodes: int) -> bytes:
    body = "\n".join(f"v{number + 1} = {OPS[number % len(OPS)]}(v{number})" for number in range(nodes))
    text = f'<ir_version: 10, opset_import: ["" : 17]> chain (float[4, 4] v0) => (float[4, 4] v{nodes}) {{ {body} }}'
    return onnx.parser.parse_model(text).SerializeToString()


def cost(nodes: int) -> tuple[float, float]:
    """Seconds and MiB, once the compiler is loaded."""
    texelc.compile(chain(len(OPS)), target="cpu")
    source = chain(nodes)
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    texelc.compile(source, target="cpu")
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        costs = pool.map(cost, SIZES * ROUNDS, chunksize=1)
    for column, unit in enumerate(("s", "MiB")):
        small, large = (statistics.median(row[column] for row in costs[start::2]) for start in (0, 1))
        print(f"{small:.1f} and {large:.1f} {unit}: {large / small:.1f}x")
