"""Drivers with the habits of real boards, made of driver.c over a driver for the CPU.

They show that texelc copes with what the sources below describe. They know nothing of a real GPU's compiler or speed.

All of them:
- Refuse a `-cl-std` above their language, as the OpenCL specification says of that option.
- Allow most kernels fewer work-items than the device has. Arm's guide 101574, section 9.2, says to ask each kernel.
  The numbers are ours, and harsh.
- Divide by a reciprocal, within the 2.5 units in the last place that the specification allows.
- Count `CL_MEM_USE_HOST_PTR` as a copy (Arm's guide 101574, section 8.3.1).
- Enforce their alignments, and the rules of the extensions cl_arm_import_memory (revision 5), cl_qcom_ion_host_ptr
  (version 7) and cl_khr_external_memory. A memfd stands for a dma-buf.
"""

import ctypes
import functools
import os
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from texelc.runtime.opencl import drivers

_HEADER = Path("/usr/include/CL/cl_icd.h")
_COUNTS = (
    *("calls", "launches", "replays", "flushes", "finishes", "copied_bytes"),
    *("arm_dots", "khronos_dots", "qualcomm_dots", "inexact_divisions"),
)
_MOBILE = "cl_khr_icd cl_khr_byte_addressable_store cl_khr_fp16 cl_khr_image2d_from_buffer"
_ARM_IMPORTS = "cl_arm_import_memory cl_arm_import_memory_dma_buf cl_arm_import_memory_host"
_ARM_DOTS = "cl_arm_integer_dot_product_int8 cl_arm_integer_dot_product_accumulate_int8"


@dataclass(frozen=True)
class Habits:
    """Each field from `name` on is a macro of driver.c."""

    file: str
    target: str
    """A user would compile for this built-in target."""
    name: str
    vendor: str
    version: str
    language: str
    extensions: str
    device_items: int
    kernel_items: int
    pitch: int
    image_base: int
    launch_us: int = 50
    flushes_denormals: int = 0
    hides_functions: int = 0
    only_counts: int = 0
    real_driver: str = "intel"


RK3588 = Habits(
    *("libmali.so", "mali-g610", "Mali-LODX r0p0", "ARM", "OpenCL 2.1 v1.g6p0", "OpenCL C 2.0 v1.g6p0"),
    *(f"{_MOBILE} {_ARM_IMPORTS} {_ARM_DOTS}", 1024, 128, 64, 32),
)
"""It has OpenCL 2.1 (ARM-software/armnn#704), and only Arm's dot product (blakeblackshear/frigate#5733).

No loader knows of it.
"""
PIXEL = Habits(
    *("libOpenCL-pixel.so", "mali-g610", "Mali-G710 r0p0", "ARM", "OpenCL 3.0 v1.r38p1", "OpenCL C 3.0 v1.r38p1"),
    f"{_MOBILE} {_ARM_IMPORTS} cl_arm_import_memory_android_hardware_buffer {_ARM_DOTS} "
    "cl_khr_integer_dot_product cl_khr_command_buffer",
    *(1024, 512, 64, 32),
    hides_functions=1,
)
"""It gives its functions only through `enableOpenCL` and `loadOpenCLPointer` (opencl_wrapper.cc in TensorFlow Lite).

The extensions are those of recent Mali drivers (rockchip-linux/mpp#607, and on Android hominoids/sgminer-arm#12).
"""
ADRENO = Habits(
    *("libOpenCL.so", "adreno-740", "QUALCOMM Adreno(TM)", "QUALCOMM", "OpenCL 3.0 Adreno(TM) 740", "OpenCL C 3.0"),
    f"{_MOBILE} cl_khr_integer_dot_product cl_qcom_dot_product8 cl_qcom_ext_host_ptr cl_qcom_dmabuf_host_ptr "
    "cl_qcom_android_ahardwarebuffer_host_ptr cl_qcom_recordable_queues",
    *(1024, 128, 64, 64),
    flushes_denormals=1,
)
"""The extensions follow Oblomov/clinfo#92 and CodeLinaro/llama.cpp#17. An ICD loader cannot load it."""
OLD_MALI = Habits(
    *("libmali.so", "mali-g52", "Mali-T860", "ARM", "OpenCL 1.2 v1.r14p0", "OpenCL C 1.2 v1.r14p0"),
    *(f"{_MOBILE} cl_khr_fp64 cl_arm_import_memory", 256, 64, 16, 32),
)
"""It has no dot product, and does not list what it imports (plaidml/plaidml#39 and #182). Ours takes no host pages."""

BOARDS = {"rk3588": RK3588, "pixel": PIXEL, "adreno": ADRENO, "old-mali": OLD_MALI}
KHRONOS = replace(PIXEL, name="Khronos", extensions=f"{_MOBILE} cl_khr_external_memory cl_khr_external_memory_dma_buf")
"""This is no real driver. It imports memory only through Khronos's extension."""


def counting(driver: str) -> Habits:
    """The driver "intel" or "pocl" as it is, with a count of its calls."""
    return replace(PIXEL, file="libOpenCL.so", hides_functions=0, only_counts=1, real_driver=driver)


def _real_driver(name: str) -> str:
    registered = Path("/etc/OpenCL/vendors/pocl.icd")
    found = drivers._pip_runtime() if name == "intel" else registered.exists() and registered.read_text().strip()
    return str(found) if found else pytest.skip(f"the OpenCL driver {name} is not installed")


@functools.cache
def _built(habits: Habits) -> tempfile.TemporaryDirectory:
    if not _HEADER.exists():
        pytest.skip("OpenCL's headers are not installed")
    table = _HEADER.read_text().partition("_cl_icd_dispatch")[2]
    functions = sorted(set(re.findall(r"\b(cl[A-Z]\w+);", table)) - {"clGetExtensionFunctionAddress"})
    macros = vars(habits) | {"real_driver": _real_driver(habits.real_driver)}
    flags = [
        f'-D{key.upper()}="{each}"' if isinstance(each, str) else f"-D{key.upper()}={each}"
        for key, each in macros.items()
    ]
    flags = [*flags[2:], "-DFUNCTIONS(X)=" + " ".join(f"X({each})" for each in functions)]
    folder = tempfile.TemporaryDirectory()
    source, library = Path(__file__).with_name("driver.c"), Path(folder.name, habits.file)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wall", "-Wno-unused", *flags, source, "-o", library, "-ldl"], check=True
    )
    Path(folder.name, "vendors").mkdir()
    return folder


def environment(habits: Habits) -> dict[str, str]:
    """The variables with which a C program meets this driver where a board has it, and a loader with no platform."""
    folder = _built(habits).name
    inherited = {name: each for name, each in os.environ.items() if not name.startswith(("OCL_", "TEXELC_DEVICE"))}
    own = {"LD_LIBRARY_PATH": folder, "OCL_ICD_VENDORS": f"{folder}/vendors", "AWKWARD": f"{folder}/{habits.file}"}
    return inherited | own | {"PYTHONPATH": os.pathsep.join(sys.path)}


def run(habits: Habits, job, *arguments, in_c: bool = False):
    """Returns what a function of `jobs` gives in a process that has only this driver.

    Python does not run on phones, so it gets their drivers through its loader. It must find libmali.so by itself.
    """
    variables = environment(habits)
    if not in_c and habits.file != "libmali.so":
        variables["OCL_ICD_FILENAMES"] = variables["AWKWARD"]
    command = [sys.executable, "-c", f"from {__name__} import serve; serve({in_c})"]
    done = subprocess.run(command, input=pickle.dumps((job, arguments)), stdout=subprocess.PIPE, env=variables)
    assert done.returncode == 0, "the job failed: see its standard error"
    return pickle.loads(done.stdout)


def serve(in_c: bool) -> None:
    if in_c:
        del os.environ["OCL_ICD_FILENAMES"]  # texelc has named Intel's runtime there.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    job, arguments = pickle.load(sys.stdin.buffer)
    with replies:
        pickle.dump(job(*arguments), replies)


def counts(since: dict[str, int] | None = None) -> dict[str, int]:
    """What this process's driver has counted, in all or since earlier counts."""
    numbers = (ctypes.c_long * len(_COUNTS)).in_dll(ctypes.CDLL(os.environ["AWKWARD"]), "awkward_counts")
    return {name: number - (since or {}).get(name, 0) for name, number in zip(_COUNTS, numbers, strict=True)}
