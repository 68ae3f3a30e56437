"""The OpenCL drivers that the tests run on."""

from dataclasses import replace

import pyopencl as cl
import pytest

from texelc.compiler.settings import targets
from texelc.runtime.common.errors import DeviceError
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import description, devices

PLATFORMS = {"intel": "Intel(R) OpenCL", "pocl": "Portable Computing Language"}
pocl_is_slow = pytest.mark.parametrize(
    "each_device", ["intel", pytest.param("pocl", marks=pytest.mark.slow)], indirect=True
)
"""PoCL takes long to build kernels, so a test with many leaves it to the slow suite."""


def find(driver: str) -> cl.Device:
    """The device of "intel" or "pocl". Skips the test if that driver is not installed."""
    try:
        return devices.select(PLATFORMS[driver]).device
    except DeviceError:
        pytest.skip(f"the OpenCL driver {PLATFORMS[driver]} is not installed")


def default() -> cl.Device:
    """The device that texelc itself chooses: `TEXELC_DEVICE`, a GPU, Intel's runtime, or what is left."""
    return devices.select().device


def needs(device: cl.Device, feature: str) -> None:
    """Skips the test if the device lacks a target feature."""
    if feature not in description.describe(device).features:
        pytest.skip(f"{devices.label(device)} lacks {feature}")


def unchained(device: cl.Device) -> Target:
    """The device's target without chains, for a test that counts a launch for each kernel."""
    target = description.describe(device)
    return replace(target, features=tuple(feature for feature in target.features if feature != "ptx_chains"))


def aligned(name: str, device: cl.Device) -> Target:
    """A built-in target whose sub-buffers start where the device allows."""
    return replace(targets.resolve(name), alignment=description.describe(device).alignment)
