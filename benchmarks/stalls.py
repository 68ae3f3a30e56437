"""Times the runs of a known shape while another thread meets new shapes, and until the whole plan has taken over.

    python benchmarks/stalls.py resnet50 minilm

The caches start empty. `TEXELC_DEVICE` chooses the device.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import checks
import models

import texelc

NEW_BATCHES = 2, 3


def print_stalls(name: str, seconds: float) -> None:
    model, feeds = texelc.compile(models.path(name)), models.feeds(name)
    expected = checks.reference(models.path(name), feeds)

    def timed() -> float:
        start = time.perf_counter()
        outputs = list(model.run(feeds).values())
        elapsed = time.perf_counter() - start
        if not checks.relative_error(outputs, expected) <= checks.TOLERANCES["fp32"]:
            sys.exit(f"error: a result of {name} is wrong")
        time.sleep(0.02)
        return elapsed

    usual, times = statistics.median(timed() for _ in range(9)), []
    others, end = [models.feeds(name, batch) for batch in NEW_BATCHES], time.monotonic() + seconds
    with ThreadPoolExecutor(1) as pool:
        meeting = pool.submit(lambda: [model.run(each) for each in others])
        while not meeting.done() or time.monotonic() < end:
            times.append(timed())
        meeting.result()
    worst = 1e3 * (max(times) - usual)
    print(f"{name}: usually {1e3 * usual:.0f} ms; the worst of {len(times)} runs took {worst:.0f} ms more")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=models.NAMES, metavar="MODEL")
    parser.add_argument("--seconds", type=float, default=25, help="to go on for (default: 25)")
    arguments = parser.parse_args()
    for each in arguments.models:
        with tempfile.TemporaryDirectory() as os.environ["TEXELC_CACHE_DIR"]:
            print_stalls(each, arguments.seconds)
