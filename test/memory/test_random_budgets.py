"""Random networks under random budgets. TEXELC_MEMORY_SEEDS=200 makes it a long run."""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.memory import needed_bytes, planned_bytes, run_dirty
from support.networks import random_network
from support.onnx_graphs import reference

from texelc.compiler.settings import targets
from texelc.runtime.opencl import description

SEEDS = int(os.environ.get("TEXELC_MEMORY_SEEDS", 6))
CPU = targets.resolve("cpu")
SPACES = [(CPU, "buffer"), (CPU, "texture"), (targets.resolve("adreno-650"), "texture")]
"""Buffers, the pool of images, and images over the arena."""


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_budget_from_the_smallest_up_is_kept(seed):
    model, feeds = random_network(1000 + seed, blocks=6)
    target, memory = SPACES[seed % len(SPACES)]
    plan = partial(planned_bytes, model, {"x": feeds["x"].shape}, target, memory=memory)
    plain, smallest = plan(), plan(optimize="size")
    assert needed_bytes(partial(plan, memory_budget=smallest - 1)) == smallest <= plain
    assert plan(memory_budget=plain) == plain
    for budget in smallest, int(np.random.default_rng(seed).integers(smallest, plain + 1)):
        assert plan(memory_budget=budget) <= budget


@pytest.mark.parametrize("seed", range(SEEDS))
def test_results_under_a_budget_are_those_of_the_plain_plan(device, seed):
    model, feeds = random_network(seed)
    target = description.describe(device)
    if seed % 6 == 5:
        target = replace(target, features=tuple(set(target.features) - {"image_from_buffer"}))
    elif seed % 6 == 3:
        target = replace(target, kind=("mobile", "desktop")[seed // 6 % 2], vector_width=4)
    memory = "texture" if seed % 3 == 2 else "buffer"
    plan = partial(planned_bytes, model, {"x": feeds["x"].shape}, target, memory=memory)
    plain, smallest = plan(), plan(optimize="size")
    budget = smallest + int((plain - smallest) * np.random.default_rng(seed).random() ** 2)
    options = {"device": device, "target": target, "memory": memory, "memory_budget": budget}
    assert run_dirty(model, feeds, reference(model, feeds), **options)["activation_bytes"] <= budget
