import json
import os
import subprocess
import sys

import pyopencl as cl
import pytest
from support import drivers as test_drivers

import texelc
from texelc.runtime.common.byte_counts import format_size, parse_size
from texelc.runtime.format.files import profiles
from texelc.runtime.opencl import description, devices, drivers


def test_every_way_to_name_a_device(each_device, monkeypatch):
    index = devices.available().index(each_device)
    queues = [devices.select(each) for each in (index, str(index), each_device.platform.name.upper(), each_device)]
    monkeypatch.setenv("TEXELC_DEVICE", str(index))
    queues.append(devices.select())
    assert {queue.device for queue in queues} == {each_device}
    assert len({queue.context for queue in queues}) == 1
    assert devices.select(queues[0]) is queues[0]


def test_pocl_by_its_short_name():
    assert test_drivers.find("pocl") == devices.select("pocl").device


@pytest.mark.parametrize("choice", [99, -1, "abacus"])
def test_an_unknown_device_lists_the_known_ones(choice):
    with pytest.raises(texelc.DeviceError, match=r"no OpenCL device matches .*\n  0: "):
        devices.select(choice)


def test_an_unusable_choice_is_refused(each_device):
    context = devices.select(each_device).context
    unordered = cl.CommandQueue(context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    for choice, message in (unordered, "out of order"), (context, "must be an index"):
        with pytest.raises(texelc.OptionError, match=message):
            devices.select(choice)


def test_no_driver_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(drivers, "platforms", list)
    with pytest.raises(texelc.DeviceError, match=r"texelc\[cpu\].*pocl-opencl-icd"):
        devices.select()


@pytest.mark.parametrize("started", [False, True], ids=["loader idle", "loader started"])
def test_the_pip_installed_runtime_is_found_whatever_the_loader_knows(tmp_path, started):
    if drivers._pip_runtime() is None:
        pytest.skip("intel-opencl-rt is not installed")
    script = f"""
import contextlib, pyopencl as cl
with contextlib.suppress(cl.Error):
    {started} and cl.get_platforms()
import texelc
from support import plans
assert plans.dynamic_model("Intel(R) OpenCL")[0].run({{"x": [[[[2]]]]}})["y"] == 3
assert {started} or "Intel(R) OpenCL" in [platform.name for platform in cl.get_platforms()]
"""
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("OCL_ICD_FILENAMES", None)
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_the_profile_of_a_cpu_reads_back(each_device, tmp_path):
    target = description.describe(each_device)
    assert (target.kind, target.vector_width) == ("cpu", each_device.native_vector_width_float)
    profiles.write_profile(tmp_path / "cpu.json", target)
    assert profiles.read_profile(tmp_path / "cpu.json") == target


@pytest.mark.parametrize(
    ("document", "target", "message"),
    [
        ({"version": 9}, {}, "upgrade texelc"),
        ({"format": "texelc"}, {}, "does not declare"),
        ({"target": {"name": "a"}}, {}, "lacks the field 'kind'"),
        ({}, {"kind": "abacus"}, "target.kind must be one of"),
        ({}, {"features": ["fp46"]}, "the feature 'fp46' is none of"),
        ({}, {"compute_units": "4"}, "compute_units must be an integer"),
        ({}, {"compute_units": 0}, "compute_units must be a positive"),
        ({}, {"gflops": float("nan")}, "gflops must be a positive"),
        ({}, {"alignment": 100}, "power of two"),
        ({}, {"colour": "red"}, "unknown field 'colour'"),
        ({}, {"features": ["image_from_buffer"]}, "image_pitch_alignment"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, document, target, message):
    valid = {"format": "texelc-target", "version": 1, "target": {"name": "a", "kind": "cpu"} | target}
    (tmp_path / "p.json").write_text(json.dumps(valid | document))
    with pytest.raises(texelc.ArtifactError, match=message):
        profiles.read_profile(tmp_path / "p.json")


def test_sizes():
    sizes = {"700000": 700_000, "64MiB": 64 << 20, "64m": 64 << 20, "2.5 MB": 2_500_000, "1KiB": 1024, "3B": 3}
    assert {text: parse_size(text) for text in sizes} == sizes
    assert [format_size(size) for size in (0, 1023, 1536, 712 << 10)] == ["0 B", "1023 B", "1.5 KiB", "712 KiB"]
    for text in ("", "-1", "MiB", "1e9", "4 apples"):
        with pytest.raises(texelc.OptionError, match="not a size"):
            parse_size(text)
