"""Oclgrind simulates a device, and reports stray accesses, races, and reads of memory that nothing wrote."""

import glob
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from texelc.compiler.kernels.selection import SCHEDULES

DRIVERS = glob.glob("/usr/lib*/oclgrind/liboclgrind-rt-icd.so") + glob.glob("/usr/local/lib*/liboclgrind-rt-icd.so")
PORTABLE = {schedule.name for schedule in SCHEDULES if getattr(schedule, "unit", None) is None}
PORTABLE -= {schedule.name for schedule in SCHEDULES if schedule.is_inexact}
"""The simulator has no matrix units, and none of the instructions of x86."""

pytestmark = pytest.mark.skipif(not DRIVERS, reason="oclgrind is not installed")


def simulated(*arguments, images=False):
    """Runs Python with the simulator as its device. Returns what it printed, and the simulator's reports.

    Oclgrind 21.10 at times calls the texels of a full image uninitialised. So with `images` that check is off, and
    a first run that fills all memory with NaN stands in for it.
    """
    environment = os.environ | {
        "OCL_ICD_VENDORS": DRIVERS[0],
        "TEXELC_DEVICE": "oclgrind",
        # Its optimiser emits instructions that it cannot simulate, and removes faults.
        "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable",
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_UNINITIALIZED": "0" if images else "1",
        "OCLGRIND_MAX_ERRORS": "3",
        "OCLGRIND_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[1])]),
    }
    with tempfile.TemporaryDirectory() as environment["TEXELC_CACHE_DIR"]:
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    is_clean = all(line.startswith("#") for line in done.stderr.splitlines())
    return done.stdout, "" if is_clean else done.stderr


@pytest.mark.parametrize("memory", ["buffer", "texture"])
@pytest.mark.parametrize("seeds", ["default", pytest.param("1 2 3 4", marks=pytest.mark.slow)])
def test_every_schedule_on_every_shape_of_device(memory, seeds):
    schedules = set()
    for shape in ("cpu8", "desktop", "mali"):
        ran, reports = simulated("-m", "safety.simulate", shape, memory, *seeds.split(), images=memory == "texture")
        assert not reports, reports
        schedules |= set(ran.split())
    assert schedules == PORTABLE


@pytest.mark.slow
def test_random_graphs():
    _, reports = simulated("-m", "safety.fuzz", "--count", "100", "--elements", "300", images=True)
    assert not reports, reports


def test_the_simulator_reports_each_kind_of_fault():
    """Or the tests above would pass whatever the kernels do."""
    script = """
import pyopencl as cl
from texelc.runtime.opencl import devices
queue = devices.select()
source = '''kernel void faulty(global int *out) {
  local int shared[2];
  shared[0] = get_local_id(0);
  if (get_local_id(0)) out[shared[1]] = 0; else out[1] = 0;
}'''
program = cl.Program(queue.context, source).build(cache_dir=False)
program.faulty(queue, (2,), (2,), cl.Buffer(queue.context, 1, 4)).wait()
"""
    _, reports = simulated("-c", script)
    assert all(fault in reports for fault in ("data race", "Uninitialized", "Invalid write")), reports
