"""Keeps compiled plans on disk, so that a process which meets a model again need not even import the compiler.

A plan is filed under the model's bytes, the options, the target, the tuning records, the request and texelc's own
source. Each packed weight is an entry of its own, which plans share. Whatever is missing or damaged is compiled again.
"""

import functools
import hashlib
import io
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from texelc.runtime.common import cache, forks
from texelc.runtime.common.errors import warn
from texelc.runtime.common.mapped import Spill
from texelc.runtime.common.progress import Progress
from texelc.runtime.common.threads import in_threads
from texelc.runtime.format import schema
from texelc.runtime.format.layouts import NARROW_TYPES, Layout
from texelc.runtime.format.plan import Draft, Plan, Port, Program
from texelc.runtime.format.request import NeedsValue, Request
from texelc.runtime.format.signature import Signature
from texelc.runtime.format.steps import weights_of
from texelc.runtime.sizes.dim import NotGeneral, Size

if TYPE_CHECKING:
    from texelc.compiler.driver import Compiler

T = TypeVar("T")

_PIECE = 4 << 20
_REMEMBERED = 4
"""A model finds so many of the general plans that earlier processes made unasked."""


@dataclass(frozen=True)
class _Answer:
    """What the compiler said to a request: plans, or the values that it needs, or why no plan is general."""

    plans: tuple[Plan, ...] = ()
    needs: tuple[str, ...] = ()
    refusal: str = ""
    warnings: tuple[str, ...] = ()
    draft: str = ""
    """If its plan is a draft, this is the module of the whole one."""
    spare_weights: tuple[str, ...] = ()
    """That may then also use the weights with these keys."""


@functools.cache
def _compiler_version() -> str:
    """Returns a digest of texelc's source, which also tells apart two states of one checkout."""
    from texelc import compiler, dialects, runtime

    digest = hashlib.sha256()
    for package in compiler, dialects, runtime:
        for file in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _read(cls: type[T], key: str) -> T | None:
    text = cache.read_entry(cache.entry_path("plans", key))
    return None if text is None else schema.decode_as(cls, json.loads(bytes(text)), "entry")


def _write(key: str, value: object) -> None:
    cache.write_entry(cache.entry_path("plans", key), json.dumps(schema.encode(value)).encode())


def _stamp(path: str | os.PathLike[str]) -> tuple[int, ...]:
    """Returns what changes whenever a file does."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _in_memory(source: Any) -> bytes:
    """Raises ValueError for what is no model, or one that protobuf cannot hold."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if hasattr(source, "opset_import"):
        from google.protobuf.message import EncodeError

        with suppress(EncodeError):  # It is larger than 2 GiB.
            return source.SerializeToString()
    raise ValueError


def _digest(model: bytes | Path) -> str:
    """Hashes a model in pieces, on all cores. A file is never in memory as a whole."""

    def of_piece(start: int) -> bytes:
        with io.BytesIO(model) if isinstance(model, bytes) else model.open("rb") as file:
            file.seek(start)
            return hashlib.sha256(file.read(_PIECE)).digest()

    size = len(model) if isinstance(model, bytes) else model.stat().st_size
    return hashlib.sha256(b"".join(in_threads(of_piece, range(0, size, _PIECE)))).hexdigest()


def cached(source: Any, start: Callable[[Any], "Compiler"], settings: object, tuning: Path | None) -> Any:
    """Returns a compiler for a model. `start` makes the real one, and `settings` holds all that it was told."""
    try:
        is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source) and os.path.getsize(source) <= 2**31
        stamp, model = (_stamp(source), Path(source)) if is_file else (None, _in_memory(source))
        key = repr((_compiler_version(), _digest(model), settings))
    except (OSError, ValueError):
        return start(source)  # It names the fault.
    signature = _read(Signature, key)
    # Numpy learns the narrow types when the compiler is imported.
    if signature and NARROW_TYPES.keys().isdisjoint(each.dtype for each in (*signature.inputs, *signature.outputs)):
        with suppress(OSError):
            data = model.read_bytes() if isinstance(model, Path) else model
            if stamp is None or stamp == _stamp(source):
                waiting = [Spill(len(data)).moved(data)]  # The bytes are dropped once the real compiler has read them.
                return CachingCompiler(key, signature, lambda: start(waiting.pop()), tuning).as_remembered()
    del model
    compiler = start(source)
    with suppress(OSError):
        if stamp is None or stamp == _stamp(source):
            if compiler.data_files:  # Only the compiler knows these files, so such a model always starts it.
                key += repr([(str(file), _stamp(file)) for file in compiler.data_files])
            else:
                _write(key, compiler.signature)
            return CachingCompiler(key, compiler.signature, lambda: compiler, tuning).as_remembered()
    return compiler


class CachingCompiler:
    """It answers as `Compiler` does, and starts that only for what the cache lacks."""

    def __init__(self, key: str, signature: Signature, start: Callable[[], "Compiler"], tuning: Path | None) -> None:
        self._model_key, self.signature, self._tuning = key, signature, tuning
        self._compiler = functools.cache(start)
        self._remembered: dict[str, Sequence[Program]] = {}
        self._kept: tuple[str, ...] = ()
        """These nodes have overflowed half, in this process or an earlier one."""

    def as_remembered(self) -> "CachingCompiler":
        """Returns the compiler that keeps in fp32 what earlier processes found to overflow."""
        found = _read(_Overflows, repr((self._model_key, "overflows")))
        return self if found is None else self._with(found)

    def keeping(self, nodes: Sequence[str], is_survey: bool = False) -> Any:
        compiler = self._compiler().keeping(nodes, is_survey)
        if is_survey:
            return compiler
        return self._with(_Overflows(tuple(sorted({*self._kept, *nodes})), compiler.signature))

    def batching(self) -> "CachingCompiler":
        key = repr((self._model_key, self._kept, "batches"))
        return CachingCompiler(key, self.signature, lambda: self._compiler().batching(), self._tuning)

    def _with(self, found: "_Overflows") -> "CachingCompiler":
        other = CachingCompiler(
            self._model_key, found.signature, lambda: self._compiler().keeping(found.nodes), self._tuning
        )
        other._kept = found.nodes
        return other

    def _key(self, *parts: object) -> str:
        try:
            records = self._tuning and hashlib.sha256(self._tuning.read_bytes()).hexdigest()
        except OSError as error:
            records = str(error)
        return repr((self._model_key, self._kept, records, parts))

    def specialise(self, request: Request, progress: Progress | None = None, may_draft: bool = False) -> Program:
        key = self._key(asked := schema.encode(_Asked.of(request)))
        (program,) = self._answer(
            key, lambda: [self._compiler().specialise(request, progress, may_draft)], may_draft=may_draft
        )
        if request.example:
            earlier = [each for each in self._general_requests() if schema.encode(each) != asked]
            _write(self._key("general"), _History((_Asked.of(request), *earlier)[:_REMEMBERED]))
        return program

    def cover(self, request: Request, progress: Progress | None = None) -> list[Program]:
        notes: list[str] = []
        key = self._key("all of", schema.encode(_Asked.of(request)))
        return self._answer(key, lambda: self._compiler().cover(request, progress, notes.append), notes)

    def remembered(self) -> Sequence[Program]:
        """Returns the general plans that earlier processes made unasked, the newest first."""
        if (key := self._key("general")) not in self._remembered:
            self._remembered[key] = [
                program
                for asked in self._general_requests()
                for program in self._known(self._key(schema.encode(asked)), self._again(asked.request())) or ()
            ]
        return self._remembered[key]

    def _again(self, request: Request) -> Callable[[], list[Program]]:
        return lambda: [self._compiler().specialise(request, may_draft=True)]

    def _general_requests(self) -> tuple["_Asked", ...]:
        return (_read(_History, self._key("general")) or _History()).requests

    def _known(self, key: str, compile: Callable[[], list[Program]]) -> list[Program] | None:
        """Returns what the cache holds. `compile` is called only if a weight turns out to be missing."""
        if (answer := _read(_Answer, key)) is None:
            return None
        if answer.needs:
            raise NeedsValue(answer.needs)
        if answer.refusal:
            raise NotGeneral(answer.refusal)
        return _programs(key, answer, forks.once(compile))

    def _answer(
        self, key: str, compile: Callable[[], list[Program]], notes: Sequence[str] = (), may_draft: bool = False
    ) -> list[Program]:
        if (known := self._known(key, compile)) is not None and (may_draft or known[0].draft is None):
            return known
        try:
            programs = compile()
        except NeedsValue as need:
            _write(key, _Answer(needs=need.names))
            raise
        except NotGeneral as refusal:
            _write(key, _Answer(refusal=str(refusal)))
            raise
        answer = _Answer(tuple(each.plan for each in programs), warnings=tuple(notes))
        if (draft := programs[0].draft) is not None:
            answer = replace(answer, draft=draft.module, spare_weights=tuple(programs[0].weights))
        _write(key, answer)
        if self._kept:  # Only now, since a budget may leave no room for them.
            _write(repr((self._model_key, "overflows")), _Overflows(self._kept, self.signature))
        cached = _programs(key, answer, lambda: programs)
        # This stores what only the whole plan reads, so that a later process can finish the draft without the model.
        for each in set(answer.spare_weights) - {weight.key for weight in weights_of(programs[0].plan)}:
            cached[0].weights[each]()
        return cached


@dataclass(frozen=True)
class _Asked:
    """A request in a form that can be stored."""

    shapes: Mapping[str, tuple[Size, ...]]
    values: Mapping[str, Port]
    layouts: Mapping[str, Layout]
    example: Mapping[str, int]
    computed: Mapping[str, tuple[int, ...]]
    pins_computed: bool

    @staticmethod
    def of(request: Request) -> "_Asked":
        values = {
            name: Port(name, value.dtype.name, value.shape, value=tuple(value.ravel().tolist()))
            for name, value in request.values.items()
        }
        return _Asked(request.shapes, values, request.layouts, request.example, request.computed, request.pins_computed)

    def request(self) -> Request:
        values = {name: np.array(port.value, port.dtype).reshape(port.shape) for name, port in self.values.items()}
        return Request(self.shapes, values, self.layouts, self.example, (), self.computed, self.pins_computed)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Overflows:
    """The nodes of a model that must stay in fp32, and its signature when they do."""

    nodes: tuple[str, ...]
    signature: Signature


@dataclass(frozen=True)
class _History:
    requests: tuple[_Asked, ...] = ()


def _weight(key: str, is_kept: bool, compiled: Callable[[], Program]) -> np.ndarray:
    path = cache.entry_path("plans", repr((_compiler_version(), key)))
    if (stored := cache.read_entry(path)) is not None:
        return np.frombuffer(stored, np.uint8)
    data = np.ascontiguousarray(compiled().weights[key]()).reshape(-1).view(np.uint8)
    if is_kept:
        cache.write_entry(path, data.data)
    return data


def _programs(key: str, answer: _Answer, compiled: Callable[[], list[Program]]) -> list[Program]:
    for message in answer.warnings:
        warn(message)
    draft = Draft(answer.draft, lambda whole: _write(key, _Answer((whole,)))) if answer.draft else None
    programs = []
    for number, plan in enumerate(answer.plans):
        sizes = dict.fromkeys(answer.spare_weights, 0) | {each.key: each.size for each in weights_of(plan)}
        is_kept = sum(sizes.values()) <= cache.size_limit() // 2

        def own(number: int = number) -> Program:
            return compiled()[number]

        weights = {each: functools.partial(_weight, each, is_kept, own) for each in sizes}
        programs.append(Program(plan, weights, draft=draft))
    return programs
