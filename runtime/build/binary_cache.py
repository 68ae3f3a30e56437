"""Keeps the binaries that drivers have built, on disk."""

import hashlib
from contextlib import suppress
from pathlib import Path

import pyopencl as cl
import pyopencl.invoker

from texelc.runtime.common.errors import ArtifactError
from texelc.runtime.common.files import cache_directory, replacing
from texelc.runtime.format.plan import Kernel

_DIGEST_BYTES = hashlib.sha256().digest_size


def path_of(device: cl.Device, kernel: Kernel) -> Path:
    platform = device.platform
    # The vector width tells apart processors that a virtual machine gives one name.
    machine = (device.name, device.version, device.native_vector_width_float, device.extensions)
    key = repr(
        (kernel.source, kernel.options.encode(), machine, platform.name, platform.version, device.driver_version)
    )
    return cache_directory() / "binaries" / hashlib.sha256(key.encode()).hexdigest()


def read_entry(path: Path) -> bytes | None:
    """An entry starts with the digest of the rest: drivers crash on a damaged binary."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, binary = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def write_entry(path: Path, binary: bytes) -> None:
    """A cache that cannot be written costs time, and nothing else."""
    with suppress(OSError, ArtifactError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(path, durable=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
