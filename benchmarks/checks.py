"""What a right answer is: onnxruntime's, within a tolerance."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
# A last-bit difference can move a dynamically quantised value by a whole step, so such a model is judged
# by the direction of its outputs.
COSINE_TOLERANCE = 1e-2
# A container can see far more cores than it may use.
HOST_THREADS = min(os.cpu_count() or 1, 16)


def session(file: Path | bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def reference(file: Path, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    return session(file, HOST_THREADS).run(None, feeds)


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst difference, as a share of that output's largest magnitude. NaN if any value is."""
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in _pairs(outputs, expected)]))


def cosine_distance(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """One minus the lowest cosine similarity of any output."""
    pairs = _pairs(outputs, expected)
    return float(1 - np.min([np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b)) for a, b in pairs]))


def _pairs(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> list[tuple[np.ndarray, ...]]:
    shapes, expected_shapes = [a.shape for a in outputs], [b.shape for b in expected]
    if shapes != expected_shapes:
        raise ValueError(f"the outputs have shapes {shapes}, not {expected_shapes}")
    # In half, the square of a row of logits overflows.
    return [(a.astype(np.float64), b.astype(np.float64)) for a, b in zip(outputs, expected, strict=True)]
