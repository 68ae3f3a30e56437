"""`texelc devices --measure`."""

from dataclasses import replace

import pytest

import texelc
from texelc.runtime.execute import measuring, probes
from texelc.runtime.format.files import profiles
from texelc.runtime.opencl import description, devices
from texelc.tools import cli


@pytest.fixture(autouse=True)
def one_millisecond_each(monkeypatch):
    """Every launch is said to take a millisecond, since no test may depend on a real time."""
    monkeypatch.setattr(measuring._Prober, "_seconds", lambda self, call: 1e-3)
    monkeypatch.setattr(probes, "COPIED_BYTES", 1 << 20)


def broken(kernel, right, wrong):
    assert right in kernel.source
    return replace(kernel, source=kernel.source.replace(right, wrong))


def test_the_profile_holds_the_measurements(each_device, tmp_path, capsys):
    file = tmp_path / "board.json"
    assert cli.main(["devices", "--measure", "--device", each_device.platform.name, "-o", str(file)]) == 0
    measured, estimated = profiles.read_profile(file), description.describe(each_device)
    assert measured == replace(estimated, launch_us=1000, bandwidth_gbs=2.1, texture_cost=1, gflops=measured.gflops)
    assert measured.gflops != estimated.gflops
    report = capsys.readouterr().err
    assert "images: right" in report and "WRONG" not in report


def test_faulty_images_are_left_out(device, monkeypatch):
    monkeypatch.setattr(probes, "SHIFT", broken(probes.SHIFT, "CLK_ADDRESS_CLAMP", "CLK_ADDRESS_CLAMP_TO_EDGE"))
    measured = measuring.measure(devices.select(device))
    assert not measured.checks["images"] and not measured.target.max_image_width
    assert not measured.target.has("image_from_buffer")


def test_a_device_that_computes_wrongly_gets_no_profile(device, monkeypatch):
    monkeypatch.setattr(probes, "ROUND", broken(probes.ROUND, "_rte", "_rtz"))
    with pytest.raises(texelc.DeviceError, match="wrong results in the check of half storage"):
        measuring.measure(devices.select(device))
