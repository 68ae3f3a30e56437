"""Times the cells of cells.py on this checkout of texelc and on another, in turns, with the data on the device.

    python benchmarks/regression.py OLD_CHECKOUT --cells resnet50:1 bert-base:16

Each cell and checkout has a process of its own, which uses only texelc's public names. Their outputs must agree.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import checks
import numpy as np

ROUNDS, ROUND_SECONDS = 7, 0.03


def serve(parent: Connection, checkout: Path, file: Path, feeds: dict[str, np.ndarray], precision: str) -> None:
    """Sends the outputs, and then the median seconds of a round whenever it is asked."""
    sys.path.insert(0, str(checkout / "src"))
    from pyopencl import device_type
    from pyopencl.array import to_device

    import texelc

    model = texelc.compile(file, shapes={name: x.shape for name, x in feeds.items()}, precision=precision)
    outputs = model.run(feeds)
    binding = model.bind(*({name: to_device(model.queue, x) for name, x in side.items()} for side in (feeds, outputs)))
    parent.send(list(outputs.values()))
    if not model.queue.device.type & device_type.CPU:  # A launch takes longer from some cores than from others.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    while parent.recv():
        times: list[float] = []
        while sum(times) < ROUND_SECONDS:
            start = time.perf_counter()
            binding.run().wait()
            times.append(time.perf_counter() - start)
        parent.send(statistics.median(times))


def started(cell: str, checkouts: list[Path], precision: str) -> list[Connection]:
    import cells
    from zoo import torch_models

    name, batch = cell.split(":")
    file, context, children = cells.exported(name, int(batch)), multiprocessing.get_context("spawn"), []
    feeds = {f"input{number}": x.numpy() for number, x in enumerate(torch_models.seeded(name, int(batch))[1])}
    for checkout in checkouts:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, checkout, file, feeds, precision), daemon=True).start()
        children.append(ours)
    return children


def ratio(children: list[Connection]) -> float:
    def turn(child: Connection) -> float:
        child.send(True)
        return child.recv()

    old, new = np.median([list(map(turn, children)) for _ in range(ROUNDS)], axis=0)
    for child in children:
        child.send(False)
    return new / old


def main() -> None:
    import cells

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path, help="another checkout of texelc")
    parser.add_argument("--cells", nargs="+", default=cells.FITTED, metavar="MODEL:BATCH")
    parser.add_argument("--precision", default="fp16", choices=list(checks.TOLERANCES))
    arguments = parser.parse_args()
    checkouts = [arguments.baseline, Path(__file__).parents[1]]
    if not (arguments.baseline / "src" / "texelc").is_dir():
        parser.error(f"{arguments.baseline} is no checkout of texelc")
    pairs = {cell: started(cell, checkouts, arguments.precision) for cell in arguments.cells}
    for cell, (old, new) in pairs.items():
        if not checks.relative_error(new.recv(), old.recv()) <= checks.TOLERANCES[arguments.precision]:
            sys.exit(f"error: the two checkouts differ on {cell}")
    ratios = {cell: ratio(children) for cell, children in pairs.items()}
    print(*(f"{cell}: {each:.2f}x" for cell, each in ratios.items()), sep="\n")
    print(f"a geometric mean of {statistics.geometric_mean(ratios.values()):.2f}")


if __name__ == "__main__":
    main()
