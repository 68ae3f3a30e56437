"""Long use leaks nothing, threads share a compiled model, and a deep graph meets no recursion limit."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scaling
from support.classifier import classifier
from support.comparison import assert_matches

import texelc

STATM = Path("/proc/self/statm")
SLACK = 8 << 20
"""Bytes by which allocators may wander."""


def picture(side):
    return {"input": np.random.default_rng(side).standard_normal((1, 3, side, side), np.float32)}


def growth(work, times):
    """Of resident memory, which on a CPU driver includes the device's, after a warm-up."""
    if not STATM.exists():
        pytest.skip("this system does not report resident memory")
    sizes = []
    for count in (times // 10, times):
        for _ in range(count):
            work()
        gc.collect()
        sizes.append(int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    return sizes[1] - sizes[0]


def test_ten_thousand_runs_leave_memory_flat(device):
    with texelc.compile(classifier(), device) as model:
        feeds = picture(8)
        assert growth(lambda: model.run(feeds), 10_000) < SLACK


@pytest.mark.slow
def test_two_hundred_compilations_leave_memory_flat(device):
    source, feeds = classifier(), picture(224)

    def cycle():
        with texelc.compile(source, device) as model:
            model.run(feeds)

    assert growth(cycle, 200) < SLACK


def test_eight_threads_specialise_and_run_one_model(device):
    source = classifier().SerializeToString()
    with texelc.compile(source, device) as model, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda side: assert_matches(model, source, picture(side)), [8, 11] * 16))


@pytest.mark.slow
def test_a_chain_of_ten_thousand_nodes(device):
    source = scaling.chain(10_000)
    with texelc.compile(source, device) as model:
        assert_matches(model, source, {"v0": np.arange(16, dtype=np.float32).reshape(4, 4)})
