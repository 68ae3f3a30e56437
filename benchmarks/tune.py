"""Tunes benchmark models, or the shapes of matmul.py, into one file of records.

    python benchmarks/tune.py benchmarks/tuning/h100.tuning --models resnet50 --batches 1 32 --budget 60

It keeps one tuner for all cells, where `texelc tune` would start one for each.
"""

import argparse
import itertools
import logging
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import cells as cells_benchmark
import matmul
import models
import numpy as np

from texelc._matmul import product_model
from texelc.compiler.driver import Compiler
from texelc.compiler.tuning.tasks import Task
from texelc.compiler.tuning.tuner import Tuner
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import description, devices


def exported(cell: str) -> Path:
    name, batch = cell.split(":")
    return cells_benchmark.exported(name, int(batch))


def cells(arguments: argparse.Namespace, target: Target) -> Iterator[tuple[str, list[Task]]]:
    for precision, batch, name in itertools.product(arguments.precisions, arguments.batches, arguments.models):
        shapes = {key: array.shape for key, array in models.feeds(name, batch).items()}
        compiler = Compiler(models.path(name), target, precision=precision)
        yield f"{name} {precision} batch {batch}", compiler.tasks([shapes], {})
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        files = list(pool.map(exported, arguments.cells))
    for cell, file in zip(arguments.cells, files, strict=True):
        for precision in arguments.precisions:
            compiler = Compiler(file, target, precision=precision)
            yield (
                f"{cell} {precision}",
                compiler.tasks([{each.name: each.shape for each in compiler.signature.inputs}], {}),
            )
    for shape in matmul.SHAPES if arguments.matmul else []:
        shapes = {"a": (shape.batch, shape.m, shape.k), "b": (shape.batch, shape.k, shape.n)}
        yield str(shape), Compiler(product_model(np.dtype(np.float32)), target).tasks([shapes], {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", help="the file to add to")
    parser.add_argument("--device")
    parser.add_argument("--models", nargs="*", default=["resnet50", "mobilenetv2", "minilm"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("--precisions", nargs="+", default=["fp32"])
    parser.add_argument("--cells", nargs="+", default=[], choices=cells_benchmark.FITTED, metavar="MODEL:BATCH")
    parser.add_argument("--matmul", action="store_true", help="also the shapes of matmul.py")
    parser.add_argument("--budget", type=float, default=60, help="seconds for each cell")
    parser.add_argument("--log", help="a file for every trial's config and time, as JSON lines")
    arguments = parser.parse_args()
    if arguments.log:
        logging.getLogger("texelc.tuning").addHandler(logging.FileHandler(arguments.log))
        logging.getLogger("texelc.tuning").setLevel(logging.DEBUG)
    target = description.describe(devices.select(arguments.device).device)
    with closing(Tuner(target)) as tuner:
        for label, tasks in cells(arguments, target):
            tuned = tuner.tune(tasks, arguments.records, arguments.budget)
            print(
                f"{label}: {tuned.problems} of {len(tasks)} problems, {tuned.trials} trials, {tuned.failures} failed, "
                f"{tuned.default_us:.0f} us untuned, {tuned.tuned_us:.0f} us tuned",
                flush=True,
            )


if __name__ == "__main__":
    main()
