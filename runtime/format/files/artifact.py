"""The `.texelc` file: a ZIP archive of a JSON manifest, deflated OpenCL sources and raw weights."""

import functools
import hashlib
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat

import numpy as np

from texelc.runtime.common import forks
from texelc.runtime.common.errors import ArtifactError, InputError, OptionError
from texelc.runtime.common.files import PathLike, as_path, replacing
from texelc.runtime.format import feeds, schema, steps
from texelc.runtime.format.files import migrations
from texelc.runtime.format.files.validation import validate, validate_batched
from texelc.runtime.format.layouts import Layout
from texelc.runtime.format.plan import Kernel, Plan, Program, Weight
from texelc.runtime.format.signature import Signature
from texelc.runtime.format.steps import is_probe, leaves_of, weights_of

FORMAT = "texelc"
VERSION = 3

_MANIFEST = "manifest.json"
_CHECKSUM = "manifest.sha256"
_MAX_SOURCE_BYTES = 512 << 20
_MAX_TEXT_BYTES = 64 << 20
_QUICK_TO_PARSE = 1 << 20
_PAGE, _CACHE_LINE = 4096, 128
"""A weight starts at a multiple of one of these, so that a host that maps the file can give it to a driver in place."""
_PADDING_FIELD = 0xD935
"""The ZIP extra field with which Android's zipalign pads."""


@dataclass(frozen=True)
class _Manifest:
    format: str
    version: int
    signature: Signature
    plans: tuple[Plan, ...]
    """Here the `source` of a kernel is the name of the member that holds it."""
    weights: Mapping[str, str]
    """The member that holds each weight."""
    checksums: Mapping[str, int]
    """The CRC-32 of each source and weight. It finds damage, and SHA-256 would take a third of the time to start."""
    memory_budget: int | None
    layouts: Mapping[str, Layout]
    """The layouts given at compile time, which a bare buffer is taken to have."""
    batched: tuple[Plan | None, ...] = ()
    """Each of the plans may have one that does the same for a batch of states."""


@dataclass(frozen=True)
class Contents:
    signature: Signature
    programs: tuple[Program, ...]
    memory_budget: int | None
    layouts: Mapping[str, Layout]


_one_reader = forks.new_lock()
"""Threads that read one `ZipFile` at once get each other's bytes in some versions of Python."""


def write(
    path: PathLike,
    signature: Signature,
    programs: Sequence[Program],
    memory_budget: int | None = None,
    layouts: Mapping[str, Layout] | None = None,
) -> None:
    """Equal arguments give equal bytes. Weights are evaluated one at a time, and each is stored once."""
    if nodes := [node for program in programs for call in steps.host_calls(program.plan) for node in call.nodes]:
        raise ArtifactError(
            f'cannot write "{path}": a Python function computes "{nodes[0]}", and an artifact holds only OpenCL. '
            "Write that op as a PointwiseOp or a KernelOp"
        )
    if any(is_probe(program.plan) for program in programs):
        raise ArtifactError(
            f'cannot write "{path}": its plan depends on numbers that it computes, so run it once first'
        )
    sources: dict[str, str] = {}
    weights: dict[str, str] = {}
    checksums: dict[str, int] = {}
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for program in (*programs, *(each.batched for each in programs if each.batched)):
            for kernel in _kernels(program.plan):
                if kernel.source not in sources:
                    name = sources[kernel.source] = f"kernels/{len(sources)}.cl"
                    checksums[name] = _add(archive, name, kernel.source.encode())
            for weight in weights_of(program.plan):
                if weight.key not in weights:
                    name = weights[weight.key] = f"weights/{len(weights)}.bin"
                    data = weight_data(weight, program.weights[weight.key]).data
                    checksums[name] = _add(archive, name, data, _PAGE if weight.size >= 16 * _PAGE else _CACHE_LINE)
        plans = tuple(_with_sources(program.plan, sources) for program in programs)
        batched = tuple(_with_sources(each.batched.plan, sources) if each.batched else None for each in programs)
        manifest = _Manifest(
            FORMAT, VERSION, signature, plans, weights, checksums, memory_budget, layouts or {}, batched
        )
        text = json.dumps(schema.encode(manifest), separators=(",", ":")).encode()
        if len(text) > _MAX_TEXT_BYTES or sum(len(each.encode()) for each in sources) > _MAX_SOURCE_BYTES:
            raise ArtifactError(f'cannot write "{path}": its plans are too long; save fewer shapes in one file')
        _add(archive, _MANIFEST, text)
        _add(archive, _CHECKSUM, hashlib.sha256(text).hexdigest().encode())


def _is_source(name: str) -> bool:
    return name.startswith("kernels/")


def _add(archive: zipfile.ZipFile, name: str, data: bytes | memoryview, alignment: int = 1) -> int:
    """Writes a member whose data starts at a multiple of `alignment`, and returns its checksum."""
    member = zipfile.ZipInfo(name)
    member.create_system, member.external_attr, member.file_size, member.CRC = 3, 0o644 << 16, len(data), 0
    member.compress_type = zipfile.ZIP_DEFLATED if _is_source(name) else zipfile.ZIP_STORED
    is_large = len(data) >= 1 << 30
    if alignment > 1:
        padding = -(archive.start_dir + len(member.FileHeader(is_large)) + 6) % alignment
        member.extra = struct.pack("<3H", _PADDING_FIELD, 2 + padding, alignment) + bytes(padding)
    with archive.open(member, "w", force_zip64=is_large) as stream:
        stream.write(data)
    member.extra = b""  # the directory at the end of the file needs no padding
    return member.CRC


def _kernels(plan: Plan) -> list[Kernel]:
    return [each for leaf in leaves_of(plan) for kernel in leaf.kernels for each in (kernel, kernel.self_test) if each]


def _with_sources(plan: Plan, sources: Mapping[str, str]) -> Plan:
    def with_source(kernel: Kernel) -> Kernel:
        test = kernel.self_test and with_source(kernel.self_test)
        return replace(kernel, source=sources[kernel.source], self_test=test)

    return steps.with_leaves(plan, lambda leaf: replace(leaf, kernels=tuple(map(with_source, leaf.kernels))))


def read(path: PathLike) -> Contents:
    """Checks the whole file. Weights stay in it, and it stays open, until a device asks for them."""
    with _reading(path):
        archive = zipfile.ZipFile(as_path(path))
        _check_members(archive, os.path.getsize(path))
        manifest = _read_manifest(archive)
        for name, checksum in manifest.checksums.items():
            with archive.open(entry := _member(archive, name)) as member:
                while member.read(1 << 20):  # at its end, zipfile checks the member against the entry
                    pass
            if checksum != entry.CRC:
                raise schema.Invalid(f"it is damaged: the checksum of {name} is wrong")
        kernels = [kernel for plan in (*manifest.plans, *filter(None, manifest.batched)) for kernel in _kernels(plan)]
        sources = _read_sources(archive, manifest, kernels)
        programs = []
        for plan, batched in zip(manifest.plans, chain(manifest.batched, repeat(None)), strict=False):
            validate(plan, manifest.signature)
            programs.append(_program(archive, manifest, _with_sources(plan, sources)))
            if batched is not None:
                validate_batched(batched, plan, manifest.signature)
                programs[-1] = replace(
                    programs[-1], batched=_program(archive, manifest, _with_sources(batched, sources))
                )
    return Contents(manifest.signature, tuple(programs), manifest.memory_budget, manifest.layouts)


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (schema.Invalid, InputError, OptionError) as error:
        raise ArtifactError(f'cannot load "{path}": {error}') from None
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise ArtifactError(f'cannot load "{path}": {error.strerror}') from None
    # zipfile reports a damaged header as any of these.
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, OverflowError, RuntimeError, zlib.error) as error:
        raise ArtifactError(f'cannot load "{path}": it is damaged, or not a texelc artifact ({error})') from None


def _check_members(archive: zipfile.ZipFile, file_size: int) -> None:
    """Only the sources may be larger than they are in the file, and only up to a limit."""
    members = archive.infolist()
    deflated = [each for each in members if each.compress_type == zipfile.ZIP_DEFLATED and _is_source(each.filename)]
    stored = [each for each in members if each.compress_type == zipfile.ZIP_STORED]
    if len(deflated) + len(stored) < len(members) or any(each.compress_size != each.file_size for each in stored):
        raise schema.Invalid("it has compressed members other than kernels, so it is damaged or not a texelc artifact")
    if sum(each.compress_size for each in members) > file_size:
        raise schema.Invalid("it is damaged: its members are larger than the file")
    if sum(each.file_size for each in deflated) > _MAX_SOURCE_BYTES:
        raise schema.Invalid(f"its kernels are larger than the limit of {_MAX_SOURCE_BYTES} bytes")


def _member(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    try:
        return archive.getinfo(name)
    except KeyError:
        raise schema.Invalid(f"it is damaged, or not a texelc artifact: it lacks {name!r:.60}") from None


def _read_text(archive: zipfile.ZipFile, name: str) -> bytes:
    member = _member(archive, name)
    if member.file_size > _MAX_TEXT_BYTES:
        raise schema.Invalid(f"{name} is larger than the limit of {_MAX_TEXT_BYTES} bytes")
    return archive.read(member)


def _read_manifest(archive: zipfile.ZipFile) -> _Manifest:
    text = _read_text(archive, _MANIFEST)
    # A newer version may check itself in another way, so the version comes first unless parsing would take long.
    document = schema.parse(text, FORMAT, VERSION) if len(text) < _QUICK_TO_PARSE else None
    if hashlib.sha256(text).hexdigest().encode() != _read_text(archive, _CHECKSUM):
        raise schema.Invalid(f"it is damaged: the checksum of {_MANIFEST} is wrong")
    steps = migrations.of_artifact(partial(_read_text, archive))
    document = migrations.upgraded(document or schema.parse(text, FORMAT, VERSION), steps)
    manifest = schema.decode(_Manifest, document, "manifest")
    if not manifest.plans:
        raise schema.Invalid("it holds no plan")
    signature = manifest.signature
    feeds.check_known(manifest.layouts, (*signature.inputs, *signature.outputs), "port")
    return manifest


def _read_sources(archive: zipfile.ZipFile, manifest: _Manifest, kernels: list[Kernel]) -> dict[str, str]:
    names = {kernel.source for kernel in kernels}
    if unlisted := names - manifest.checksums.keys():
        raise schema.Invalid(f"the kernel source {min(unlisted)!r:.60} has no checksum")
    return {name: _read_text(archive, name).decode() for name in names}


def _program(archive: zipfile.ZipFile, manifest: _Manifest, plan: Plan) -> Program:
    weights = {}
    for weight in weights_of(plan):
        name = manifest.weights.get(weight.key, "")
        if name not in manifest.checksums or _member(archive, name).file_size != weight.size:
            raise schema.Invalid(f"it lacks the {weight.size} bytes of the weight {weight.key!r:.80}")
        weights[weight.key] = functools.partial(_read_weight, archive, name)
    return Program(plan, weights)


def _read_weight(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """ZIP's own checksum catches a file that was overwritten since it was loaded."""
    with _reading(str(archive.filename)), _one_reader:
        return np.frombuffer(archive.read(name), np.uint8)


def weight_data(weight: Weight, evaluate: Callable[[], np.ndarray]) -> np.ndarray:
    """The bytes of a weight."""
    data = np.ascontiguousarray(evaluate()).reshape(-1).view(np.uint8)
    if data.size != weight.size:
        raise ArtifactError(f'the weight "{weight.key}" has {data.size} bytes, not the planned {weight.size}')
    return data
