"""Lays a plan's small constants side by side in one buffer, since a driver charges a launch for each that it takes."""

import hashlib
from collections.abc import Callable, Mapping
from itertools import accumulate

import numpy as np

from texelc.compiler.builder.rounding import aligned
from texelc.runtime.format import plan

SMALL_BYTES = 16384
"""Biases and scales are below this. Larger constants keep their own buffers, which a model's plans share."""
ALIGNMENT = 128

Make = Callable[[], np.ndarray]


def is_small(weight: plan.Weight) -> bool:
    return weight.image is None and 0 < weight.size <= SMALL_BYTES


def pooled(members: Mapping[plan.Weight, Make]) -> tuple[plan.Weight, Make, dict[plan.Weight, int]]:
    """Returns the buffer, what makes its bytes, and the offset of each member."""
    ordered = sorted(members, key=lambda each: each.key)
    *starts, size = accumulate((aligned(each.size, ALIGNMENT) for each in ordered), initial=0)
    key = hashlib.blake2b(" ".join(each.key for each in ordered).encode(), digest_size=16).hexdigest()

    def make() -> np.ndarray:
        data = np.zeros(size, np.uint8)
        for weight, start in zip(ordered, starts, strict=True):
            data[start : start + weight.size] = members[weight]().view(np.uint8)
        return data

    return plan.Weight(key, size), make, dict(zip(ordered, starts, strict=True))
