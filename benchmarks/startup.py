"""Times the way to a first result: from an ONNX file, from an artifact, and over sentences of many lengths.

    python benchmarks/startup.py

Each runs in a new process, and includes starting Python. `TEXELC_DEVICE` chooses the device.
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

SENTENCES = 100
ALL_SENTENCES = """
import sys, numpy, {module}
session, data = {module}.InferenceSession(sys.argv[1]), numpy.load(sys.argv[2])
feeds = ({{each.name: data[f"{{number}} {{each.name}}"] for each in session.get_inputs()}} for number in range({count}))
numpy.save(sys.argv[3], numpy.concatenate([session.run(None, each)[0][0] for each in feeds]))
"""
WARM_RUNS = 5
FIRST_RESULT = """
import sys, numpy, texelc
(y,) = texelc.{opener}(sys.argv[1]).run(dict(numpy.load(sys.argv[2]))).values()
numpy.save(sys.argv[3], y)
"""


def check(outputs: list[np.ndarray], expected: list[np.ndarray]) -> None:
    if not checks.relative_error(outputs, expected=expected) <= checks.TOLERANCES["fp32"]:
        sys.exit("error: a result is wrong")


def timed(script: str, file: Path, folder: Path, expected: list[np.ndarray]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script, file, folder / "x.npz", folder / "y.npy"], check=True)
    seconds = time.perf_counter() - start
    check([np.load(folder / "y.npy")], expected)
    return seconds


def resnet(folder: Path) -> None:
    file, feeds = models.path("resnet50"), models.feeds("resnet50")
    expected = checks.reference(file, feeds)
    np.savez(folder / "x.npz", **feeds)
    from_onnx, from_artifact = (FIRST_RESULT.format(opener=opener) for opener in ("compile", "load"))
    print(f"ResNet-50 from ONNX, cold cache: {timed(from_onnx, file, folder, expected):.1f} s", flush=True)
    texelc.compile(file, shapes={name: array.shape for name, array in feeds.items()}).save(folder / "m.texelc")
    for label, script, path in ("ONNX", from_onnx, file), ("an artifact", from_artifact, folder / "m.texelc"):
        times = [timed(script, path, folder, expected) for _ in range(WARM_RUNS)]
        print(f"ResNet-50 from {label}, warm cache: median {statistics.median(times):.2f} s", flush=True)


def minilm(folder: Path) -> None:
    file, lengths = models.path("minilm"), np.random.default_rng(0).integers(5, 80, SENTENCES)
    feeds = [models.feeds("minilm", length=length) for length in lengths]
    session = checks.session(file, checks.HOST_THREADS)
    expected = [np.concatenate([session.run(None, each)[0][0] for each in feeds])]
    np.savez(folder / "x.npz", **{f"{at} {name}": x for at, each in enumerate(feeds) for name, x in each.items()})
    ours, peer = (ALL_SENTENCES.format(module=module, count=SENTENCES) for module in ("texelc", "onnxruntime"))
    label = f"MiniLM on {SENTENCES} sentences of {len(set(lengths))} lengths"
    print(f"{label}, cold cache: {timed(ours, file, folder, expected):.1f} s", flush=True)
    for name, script in ("warm cache", ours), ("onnxruntime", peer):
        times = [timed(script, file, folder, expected) for _ in range(WARM_RUNS)]
        print(f"{label}, {name}: median {statistics.median(times):.2f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["TEXELC_CACHE_DIR"] = name
        resnet(Path(name))
        minilm(Path(name))
