"""Builds kernels with the compilers of four GPUs, and reads what each says about the code that it made."""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from offline import debian, mesa_child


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

    @property
    def is_clean(self) -> bool:
        return not self.spilled and not self.private_bytes


class BuildFailed(Exception):
    pass


def _last(pattern: str, log: str, default: int | None = None) -> int:
    """Mesa builds a kernel twice, and the second is the one that an ordinary launch runs."""
    if found := re.findall(pattern, log):
        return int(found[-1])
    if default is None:
        raise BuildFailed(log[-2000:])
    return default


def _output(command: Sequence[str | Path]) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace").stdout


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


def _intel(file: Path) -> Figures:
    ocloc = next(debian.root("amd64").glob("usr/bin/ocloc*"))
    options = ["-device", "tgllp", "-options", "-cl-std=CL1.2", "-output_no_suffix", "-output", file.with_suffix("")]
    log = _output(debian.native(ocloc, "compile", "-file", file, *options))
    if (binary := file.with_suffix(".bin")).exists():
        log = binary.read_bytes().decode("latin-1")  # it describes its kernel in YAML
    lanes = _last(r"simd_size: +(\d+)", log)
    return Figures(
        registers=_last(r"grf_count: +(\d+)", log) * 8 // lanes,
        spilled=_last(r"spill_size: +(\d+)", log, 0),
        private_bytes=_last(r"private_size: +(\d+)", log, 0),
        lanes=lanes,
    )


def _amd(file: Path) -> Figures:
    libraries = f"--rocm-device-lib-path=/usr/lib/llvm-{debian.CLANG}/lib/clang/{debian.CLANG}/amdgcn/bitcode"
    options = ["-cl-std=CL1.2", "-O3", "-target", "amdgcn-amd-amdhsa", "-mcpu=gfx1100", libraries]
    log = _output(debian.native(f"clang-{debian.CLANG}", *options, "-S", file, "-o", "-"))
    return Figures(
        registers=_last(r"\.vgpr_count: +(\d+)", log),
        spilled=4 * _last(r"\.vgpr_spill_count: +(\d+)", log),
        private_bytes=_last(r"\.private_segment_fixed_size: +(\d+)", log),
        instructions=len(re.findall(r"^\t[a-z]+_\w+", log.partition("; -- End function")[0], re.MULTILINE)),
    )


COMPILERS: dict[str, Callable[[list[Path]], list[Figures]]] = {
    "mali": _mali,
    "adreno": _adreno,
    "intel": lambda files: list(map(_intel, files)),
    "amd": lambda files: list(map(_amd, files)),
}
_BATCH = 24


def figures(gpu: str, sources: Sequence[str]) -> list[Figures]:
    """Returns what a GPU's compiler makes of each kernel. It is asked only about texts that it has not seen."""
    (folder := debian.HOME / "figures" / gpu).mkdir(parents=True, exist_ok=True)
    entries = {source: folder / hashlib.sha256(source.encode()).hexdigest() for source in sources}
    missing = [source for source, entry in entries.items() if not entry.exists()]
    for start in range(0, len(missing), _BATCH):
        batch = missing[start : start + _BATCH]
        with tempfile.TemporaryDirectory() as scratch:
            files = [Path(scratch, f"{number}.cl") for number in range(len(batch))]
            for file, source in zip(files, batch, strict=True):
                file.write_text(source)
            for source, found in zip(batch, COMPILERS[gpu](files), strict=True):
                entries[source].write_text(json.dumps(asdict(found)))
    return [Figures(**json.loads(entries[source].read_text())) for source in sources]
