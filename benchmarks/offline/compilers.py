"""Builds kernels with the compilers of several GPUs, and reads what each says about the code that it made."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from offline import debian, mesa_child
from texelc.runtime.format.plan import Kernel


@dataclass(frozen=True)
class Figures:
    registers: int
    """A work-item has so many of 32 bits. Intel's compiler only tells how many it could have."""
    spilled: int
    """This is 0 if nothing spills. Mali's and Adreno's compilers count instructions, and the others bytes."""
    private_bytes: int
    instructions: int | None = None
    lanes: int | None = None
    """So many work-items share an instruction, where the compiler is free to choose."""
    on_unit: int = 0
    """So many of the instructions are those of a matrix unit."""

    @property
    def is_clean(self) -> bool:
        return not self.spilled and not self.private_bytes


Builder = Callable[[Mapping[Path, str]], list[Figures]]
"""It takes files of source, each with its flags."""


class BuildFailed(Exception):
    pass


def _last(pattern: str, log: str, default: int | None = None) -> int:
    """Mesa builds a kernel twice, and the second is the one that an ordinary launch runs."""
    if found := re.findall(pattern, log):
        return int(found[-1])
    if default is None:
        raise BuildFailed(log[-2000:])
    return default


def _output(command: Sequence[str | Path], settings: Mapping[str, str] = {}) -> str:
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, env={**os.environ, **settings}, text=True, errors="replace", **streams).stdout


def _mesa_logs(driver: str, settings: dict[str, str], files: list[Path]) -> list[str]:
    """A shim library stands in for the GPU's kernel driver."""
    is_emulated = driver == "panfrost"
    (cache := debian.HOME / f"{driver}.cache").mkdir(parents=True, exist_ok=True)
    (link := files[0].parent / "cache").symlink_to(cache)
    settings = settings | {
        "LD_PRELOAD": f"lib{driver}_noop_drm_shim.so",
        "MESA_SHADER_CACHE_DIR": str(link),
        "OCL_ICD_FILENAMES": "",
        "OCL_ICD_VENDORS": "libRusticlOpenCL.so.1",
        "RUSTICL_ENABLE": driver,
    }
    for file in files:  # This build of Mesa cannot link its own sine and cosine.
        file.write_text(re.sub(r"= (sin|cos|tan)\(", r"= native_\1(", file.read_text()))
    child = ["-I", mesa_child.__file__, *files]
    if is_emulated:
        log = _output(debian.emulated(settings, "python3", *child))
    else:
        log = _output(debian.native("env", *map("=".join, settings.items()), sys.executable, *child))
    if len(logs := log.split(mesa_child.MARK)[1:]) < len(files):
        raise BuildFailed(log[-2000:])
    return logs


def _mali(files: list[Path]) -> list[Figures]:
    return [
        Figures(
            registers=_last(r"(\d+) registers used", log),
            spilled=_last(r"(\d+):\d+ spills", log),
            private_bytes=_last(r"private memory: (\d+)", log),
            instructions=_last(r"(\d+) instrs,", log),
        )
        for log in _mesa_logs("panfrost", {"PAN_GPU_ID": "a867", "BIFROST_MESA_DEBUG": "shaderdb"}, files)
    ]


def _adreno(files: list[Path]) -> list[Figures]:
    return [
        Figures(
            registers=4 * _last(r"(\d+) full,", log),
            spilled=len(re.findall(r"\bstp\.", log.rpartition("Native code")[2])),
            private_bytes=_last(r"private memory: (\d+)", log),
            instructions=_last(r"(\d+) instr,", log),
        )
        for log in _mesa_logs("freedreno", {"FD_GPU_ID": "660", "IR3_SHADER_DEBUG": "cs"}, files)
    ]


def _intel(device: str, file: Path, flags: str) -> Figures:
    ocloc, dumps = next(debian.root("amd64").glob("usr/bin/ocloc*")), file.with_suffix(".dumps")
    options = ["-device", device, "-options", flags, "-output_no_suffix", "-output", file.with_suffix("")]
    settings = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(dumps)}
    log = _output(debian.native(ocloc, "compile", "-file", file, *options), settings)
    if (binary := file.with_suffix(".bin")).exists():
        log = binary.read_bytes().decode("latin-1")  # it describes its kernel in YAML
    lanes, words = _last(r"simd_size: +(\d+)", log), 16 if device == "bmg" else 8
    return Figures(
        registers=_last(r"grf_count: +(\d+)", log) * words // lanes,
        spilled=_last(r"spill_size: +(\d+)", log, 0),
        private_bytes=_last(r"private_size: +(\d+)", log, 0),
        lanes=lanes,
        on_unit=max(each.read_text().count(" dpas.") for each in dumps.glob("*.asm")),
    )


def _amd(device: str, file: Path, flags: str) -> Figures:
    libraries = f"--rocm-device-lib-path=/usr/lib/llvm-{debian.CLANG}/lib/clang/{debian.CLANG}/amdgcn/bitcode"
    options = [*flags.split(), "-O3", "-target", "amdgcn-amd-amdhsa", f"-mcpu={device}", libraries]
    log = _output(debian.native(f"clang-{debian.CLANG}", *options, "-S", file, "-o", "-"))
    return Figures(
        registers=_last(r"\.vgpr_count: +(\d+)", log),
        spilled=4 * _last(r"\.vgpr_spill_count: +(\d+)", log),
        private_bytes=_last(r"\.private_segment_fixed_size: +(\d+)", log),
        instructions=len(re.findall(r"^\t[a-z]+_\w+", log.partition("; -- End function")[0], re.MULTILINE)),
        on_unit=log.count("\tv_wmma_"),
    )


def _each(build: Callable[[str, Path, str], Figures], device: str) -> Builder:
    return lambda files: [build(device, *each) for each in files.items()]


COMPILERS: dict[str, Builder] = {
    "mali-g610": lambda files: _mali(list(files)),
    "adreno-650": lambda files: _adreno(list(files)),
    "intel-iris-xe": _each(_intel, "tgllp"),
    "intel-arc-a770": _each(_intel, "dg2"),
    "intel-arc-b580": _each(_intel, "bmg"),
    "amd-rx-7900-xtx": _each(_amd, "gfx1100"),
    "amd-rx-9070": _each(_amd, "gfx1200"),
}
"""Mesa lacks the extensions that a kernel's flags ask for, so it builds the portable forms."""
_BATCH = 24


def figures(gpu: str, kernels: Sequence[Kernel]) -> list[Figures]:
    """Returns what a GPU's compiler makes of each kernel. It is asked only about those that it has not seen."""
    (folder := debian.HOME / "figures" / gpu).mkdir(parents=True, exist_ok=True)
    entries = {each: folder / hashlib.sha256((each.options + each.source).encode()).hexdigest() for each in kernels}
    missing = [kernel for kernel, entry in entries.items() if not entry.exists()]
    for start in range(0, len(missing), _BATCH):
        batch = missing[start : start + _BATCH]
        with tempfile.TemporaryDirectory() as scratch:
            files = {Path(scratch, f"{number}.cl"): kernel.options for number, kernel in enumerate(batch)}
            for file, kernel in zip(files, batch, strict=True):
                file.write_text(kernel.source)
            for kernel, found in zip(batch, COMPILERS[gpu](files), strict=True):
                entries[kernel].write_text(json.dumps(asdict(found)))
    return [Figures(**json.loads(entries[kernel].read_text())) for kernel in kernels]
