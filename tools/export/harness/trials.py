"""Writes kernels with seeded operands, and the questions for a driver, as `templates/harness_trials.c` reads them."""

import functools

import numpy as np

from texelc.runtime.build.trials import MAX_ROTATION, PERIOD, TOLERANCES, Trial, Weights, seeded
from texelc.runtime.execute import probes
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import images, queries
from texelc.tools.export.harness.bundle import Bundle, Words, element_type, listed, real

_MEMORY = 512 << 20
"""The probes are sized for a device with so many bytes."""


@functools.cache
def _period(dtype: str) -> bytes:
    return seeded(dtype, PERIOD).tobytes()


def trial_words(bundle: Bundle, label: str, trial: Trial, weights: Weights) -> Words:
    """An operand repeats its data until it is full. A result has none, and starts as zeros."""
    operands = []
    for number, operand in enumerate(trial.operands):
        image, period = operand.image, bundle.blob(b"" if operand.is_result else _period(operand.dtype))
        shape = [images.image_format(image.dtype).channel_data_type, image.width, image.height] if image else [0, 0, 0]
        kind = [
            element_type(operand.dtype),
            real(TOLERANCES.get(operand.dtype, 0)),
            operand.is_weight,
            operand.is_result,
        ]
        own = bundle.blob(np.ascontiguousarray(weights[number])) if number in weights else [0, 0]
        operands.append([operand.size, *shape, *kind, *period, *own])
    kernel = trial.kernel
    texts = [word for each in (label, kernel.name, kernel.options, kernel.source) for word in bundle.text(each)]
    numbers = [
        trial.groups,
        trial.items,
        trial.takes_offsets,
        trial.status_words,
        min(trial.model_weights, MAX_ROTATION),
    ]
    return [*texts, *numbers, *bundle.blob(np.array(trial.scalars, "<i4")), *listed(operands)]


def probes_words(bundle: Bundle, target: Target) -> Words:
    timed = probes.timed(target, _MEMORY).items()
    return listed([real(work), *trial_words(bundle, name, trial, {})] for name, (trial, work) in timed)


def queries_words(bundle: Bundle) -> Words:
    """The answer to each is a text, a list of sizes or else a number."""
    kinds = dict.fromkeys(queries.TEXTS, ord("t")) | dict.fromkeys(queries.LISTS, ord("l"))
    return listed([query, kinds.get(name, ord("n")), *bundle.text(name)] for name, query in queries.REPORTED.items())
