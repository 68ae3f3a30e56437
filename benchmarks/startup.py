"""Times the way to a first result: from an ONNX file, from an artifact, and for each new length of a sentence.

    python benchmarks/startup.py

The first two run in new processes, and include starting Python. `TEXELC_DEVICE` chooses the device.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checks
import models
import numpy as np

import texelc

LENGTHS = range(7, 157, 3)
"""They follow a first run at 128, which also loads the weights."""
WARM_RUNS = 5
FIRST_RESULT = """
import sys, numpy, texelc
(y,) = texelc.{opener}(sys.argv[1]).run(dict(numpy.load(sys.argv[2]))).values()
numpy.save(sys.argv[3], y)
"""


def check(outputs: list[np.ndarray], expected: list[np.ndarray]) -> None:
    if not checks.relative_error(outputs, expected=expected) <= checks.TOLERANCES["fp32"]:
        sys.exit("error: a result is wrong")


def first_result(opener: str, file: Path, folder: Path, expected: list[np.ndarray]) -> float:
    start = time.perf_counter()
    script = FIRST_RESULT.format(opener=opener)
    subprocess.run([sys.executable, "-c", script, file, folder / "x.npz", folder / "y.npy"], check=True)
    seconds = time.perf_counter() - start
    check([np.load(folder / "y.npy")], expected)
    return seconds


def resnet(folder: Path) -> None:
    file, feeds = models.path("resnet50"), models.feeds("resnet50")
    expected = checks.reference(file, feeds)
    np.savez(folder / "x.npz", **feeds)
    print(f"ResNet-50 from ONNX, cold cache: {first_result('compile', file, folder, expected):.1f} s", flush=True)
    texelc.compile(file, shapes={name: array.shape for name, array in feeds.items()}).save(folder / "m.texelc")
    times = [first_result("load", folder / "m.texelc", folder, expected) for _ in range(WARM_RUNS)]
    print(f"ResNet-50 from an artifact, warm cache: median {statistics.median(times):.2f} s", flush=True)


def minilm() -> None:
    file, times, results = models.path("minilm"), [], []
    model = texelc.compile(file)
    for length in (128, *LENGTHS):
        feeds, start = models.feeds("minilm", length=length), time.perf_counter()
        results.append((feeds, list(model.run(feeds).values())))
        times.append(time.perf_counter() - start)
    for feeds, outputs in results:
        check(outputs, checks.reference(file, feeds))
    print(f"MiniLM at a new length: median {statistics.median(times[1:]):.2f} s, longest {max(times[1:]):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["TEXELC_CACHE_DIR"] = name
        resnet(Path(name))
        minilm()
