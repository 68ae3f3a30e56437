"""`Model` is a compiled model, as the caller sees it."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

import numpy as np
import pyopencl as cl

from texelc.runtime import batching, caller_memory
from texelc.runtime.binding import Binding, BoundPlan
from texelc.runtime.catalogue import Catalogue
from texelc.runtime.common import forks
from texelc.runtime.common.errors import DeviceError, InputError, UnsupportedError
from texelc.runtime.common.files import PathLike
from texelc.runtime.common.progress import Progress, check_progress
from texelc.runtime.entries import Entry, Values
from texelc.runtime.execute.flow import Miss
from texelc.runtime.execute.session import DeviceCopies, Session, Timing
from texelc.runtime.execute.status import Overflow
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import feeds, ranges
from texelc.runtime.format.files import artifact
from texelc.runtime.format.general import Sizes
from texelc.runtime.format.layouts import Shape, is_count
from texelc.runtime.format.pictures import Picture
from texelc.runtime.format.plan import Declared, Metadata, Program
from texelc.runtime.opencl import devices, failures, host_memory, imports
from texelc.runtime.state import Journals, State, read_journals
from texelc.runtime.statistics import statistics

Feeds = Mapping[str, np.typing.ArrayLike]
T = TypeVar("T")


@contextmanager
def _undone_on_failure(undo: Callable[[], None]) -> Iterator[None]:
    """After a failure of the driver, nothing more can be enqueued."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, cl.Error | MemoryError):
            undo()
        raise


class Model:
    """A model comes from `texelc.compile` or `texelc.load`. Any thread may call it; its runs take turns."""

    def __init__(
        self, catalogue: Catalogue, device: devices.DeviceChoice = None, memory_budget: int | None = None
    ) -> None:
        self._catalogue = catalogue
        self._given = catalogue.signature.without_state()
        self._device = device
        self._memory_budget = memory_budget
        self._workspace: Workspace | None = None
        self._bindings: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._pools = batching.Pools()
        self._lock = forks.new_lock()
        self._closed = False
        forks.never_free_in_child(self)

    @property
    def inputs(self) -> tuple[Declared, ...]:
        """The name, type and shape of each input, as the ONNX model declares them. Those of the state are left out."""
        return self._given.inputs

    @property
    def outputs(self) -> tuple[Declared, ...]:
        return self._given.outputs

    @property
    def metadata(self) -> Metadata:
        """What the ONNX file says about itself, such as its producer and its own keys and values."""
        return self._catalogue.signature.metadata or Metadata()

    @property
    def pictures(self) -> dict[str, Picture]:
        """The picture of each input that takes frames. Its `to_frame` maps boxes back."""
        return {each.name: each.picture for each in self.inputs if each.picture}

    @property
    def has_state(self) -> bool:
        """Whether `run` needs a state from `new_state`."""
        return bool(self._catalogue.signature.state)

    @property
    def queue(self) -> cl.CommandQueue:
        """The queue that the model runs on. Memory to bind belongs in its context."""
        with self._lock:
            return self._open().queue

    def new_state(self) -> State:
        """Returns empty caches and zero recurrent state. One model serves any number of states."""
        if not self.has_state:
            raise InputError('the model has no state: compile it with state="auto", or with pairs of names')
        return State(self._catalogue.signature, self._lock)

    def run(
        self, inputs: Feeds, state: State | None = None, *, _copies: DeviceCopies | None = None
    ) -> dict[str, np.ndarray]:
        """Runs the model on host arrays, and returns new ones in the order of the graph's outputs."""

        def work(session: Session, arrays: Values) -> dict[str, np.ndarray]:
            results = session.run(arrays, copies=_copies)
            if state is not None:
                state._commit()
            return results

        return self._running(inputs, state, work)

    def run_batch(self, inputs: Sequence[Feeds], states: Sequence[State]) -> list[dict[str, np.ndarray]]:
        """Runs each state on its own inputs, and returns what `run` would for each. If it fails, no state advances.

        States of any lengths that take equally many tokens share one run, which reads the weights once.
        """
        if not all(isinstance(each, list | tuple) for each in (inputs, states)) or len(inputs) != len(states):
            raise InputError("run_batch needs a list of inputs and a list of states, which are equally long")
        for state in states:
            self._check_state(state, is_needed=True)
        if len(set(states)) < len(states):
            raise InputError("run_batch is given one state twice: copy it first")
        arrays = [feeds.as_arrays(self._given, each) for each in inputs]
        with self._lock:
            while True:
                members = []
                for own, state in zip(arrays, states, strict=True):
                    shapes, entry = self._plan_for(own, state)
                    members.append(batching.Member(state, own, shapes, entry, entry.sizes))
                try:
                    self._run_members(members)
                    return [member.results for member in members]
                except Overflow as overflow:
                    failure = overflow
                for member in members:  # Alone, each finds all of its nodes that overflow.
                    self._running(member.arrays, member.state, partial(self._rehearse, member.state))
                self._catalogue.keep_in_fp32(failure, members[0].entry, members[0].shapes, lambda entry: None)

    def _run_members(self, members: Sequence[batching.Member]) -> None:
        """Runs one group after the other. The states advance only when the last has succeeded."""
        groups, commits = list(batching.grouped(members, self._catalogue)), []
        with ExitStack() as undoing:
            for group in groups:
                if isinstance(group, batching.Group):
                    session, commit, undo = self._run_group(group), group.commit, group.undo
                else:
                    session, commit, undo = self._run_alone(group), group.state._commit, group.state._undo
                commits.append(commit)
                if group is not groups[-1]:
                    undoing.callback(undo, self._journals(session))
            undoing.pop_all()
        for commit in commits:
            commit()

    def _run_alone(self, member: batching.Member) -> Session:
        def work(session: Session) -> Session:
            member.results = session.run(member.arrays)
            return session

        member.entry.sizes = member.sizes
        return self._attempt(member.entry, member.shapes, member.state, work)

    def _run_group(self, group: batching.Group) -> Session:
        entry, workspace = group.entry, self._open()
        try:
            if entry.batch_session is None:
                entry.batch_session = self._new_session(self._catalogue.batched(entry), group.sizes)
            group.prepare(session := entry.batch_session, workspace, self._pools)
            with _undone_on_failure(lambda: group.undo(self._journals(session))):
                group.run(session)
            return session
        except (cl.Error, MemoryError) as error:
            raise self._recover(entry, error) from None

    def profile(self, inputs: Feeds, runs: int = 1, state: State | None = None) -> list[list[Timing]]:
        """Runs the model `runs` times after a warm-up, and returns the time of each launch of each run.

        Each run starts from the same `state`, which does not advance.
        """
        if not is_count(runs):
            raise InputError(f"runs must be a count, not {runs!r}")
        return self._running(
            inputs, state, lambda session, arrays: session.profile(arrays, runs, partial(self._undo, session, state))
        )

    def _running(self, inputs: Feeds, state: State | None, work: Callable[[Session, Values], T]) -> T:
        """Holds the lock, and calls `work` with a session that is ready for these inputs: with another if it must."""
        self._check_state(state)
        arrays = feeds.as_arrays(self._given, inputs)
        with self._lock:
            shapes, entry = self._plan_for(arrays, state)
            misses: list[tuple[Entry, Miss]] = []
            survey = partial(self._rehearse, state, arrays=arrays)
            while True:
                try:
                    return self._attempt(entry, shapes, state, lambda session: work(session, arrays))
                except Miss as miss:
                    misses.append((entry, miss))
                    failure: Miss | Overflow = miss
                except Overflow as overflow:
                    failure = overflow
                if isinstance(failure, Miss):
                    entry = self._catalogue.after_misses(misses, shapes, arrays)
                else:
                    self._catalogue.keep_in_fp32(
                        failure, entry, shapes, lambda each: self._attempt(each, shapes, state, survey)
                    )
                    entry, misses = self._catalogue.any_layout(shapes, arrays), []

    def _plan_for(self, arrays: Values, state: State | None) -> tuple[Mapping[str, Shape], Entry]:
        """Returns the shapes of all inputs, and a plan that serves them."""
        self._check_open()
        forks.check_driver()
        shapes = {name: array.shape for name, array in arrays.items()}
        if state is not None:
            shapes = state._shapes(shapes, [each.request.shapes for each in self._catalogue.entries if each.pinned])
        return shapes, self._catalogue.any_layout(shapes, arrays)

    def _rehearse(self, state: State | None, session: Session, arrays: Values) -> None:
        """Runs, and leaves the state as it was."""
        session.run(arrays)
        self._undo(session, state)

    def _attempt(
        self, entry: Entry, shapes: Mapping[str, Shape], state: State | None, work: Callable[[Session], T]
    ) -> T:
        """Calls `work` with the session of one plan. If that fails, the state stays as it was."""
        try:
            session, budget = self._session(entry), self._memory_budget
            if state is None:
                return work(session)
            room = None if budget is None else budget - session.activation_bytes
            session.lend(state._lend(entry.program.plan, entry.sizes, shapes, self._open(), room))
            with _undone_on_failure(partial(self._undo, session, state)):
                return work(session)
        except (cl.Error, MemoryError) as error:
            raise self._recover(entry, error) from None

    def _undo(self, session: Session, state: State | None) -> None:
        if state is not None:
            state._undo(self._journals(session))

    def _journals(self, session: Session) -> Journals:
        return read_journals(self._open().queue, self._catalogue.signature.state, session)

    def _check_state(self, state: State | None, is_needed: bool = False) -> None:
        if state is None and self.has_state and not is_needed:
            raise InputError("the model has state: pass state=model.new_state() to run")
        if (state is not None or is_needed) and not (isinstance(state, State) and state._lock is self._lock):
            raise InputError(f"state must come from this model's new_state(), but is {state!r:.80}")

    def specialise(self, inputs: Feeds, *, shapes: Mapping[str, Sequence[int | range]] | None = None) -> None:
        """Compiles for inputs like these, and keeps the plan for `save`. It needs no device.

        Only an input whose value decides the plan needs an array. For the others, a shape is enough, and a
        size in it may be a range.
        """
        signature = self._catalogue.signature
        arrays = feeds.as_arrays(signature, inputs, complete=False)
        feeds.check_known(shapes or {}, signature.inputs, "input")
        complete = ranges.completed(signature, feeds.with_shapes_of(arrays, shapes or {}))
        with self._lock:
            self._check_open()
            self._catalogue.pin(complete, arrays)

    def bind(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], *, allow_copies: bool = True) -> Binding:
        """Binds the caller's memory once, for many runs. Nothing is enqueued until `Binding.run`.

        Each value is a `pyopencl.array.Array`, a `cl.Buffer`, a `cl.Image`, a `texelc.View` or a numpy
        array. Without `allow_copies`, a numpy array that the device cannot use in place is an error.
        """
        if self.has_state:
            raise UnsupportedError("a model with state cannot be bound: use run")
        with self._lock, failures.driver_errors():
            workspace = self._open()
            queue, alignment = workspace.queue, workspace.target.alignment
            entry, tensors = caller_memory.match(self._catalogue, queue, alignment, inputs, outputs)
            plan = BoundPlan(self._catalogue, entry)
            workspace.check(plan.program.plan, entry.sizes)
            try:
                binding = Binding(plan, workspace, self._lock, tensors, (inputs, outputs), allow_copies)
            except (cl.Error, MemoryError) as error:
                raise self._recover(entry, error) from None
            self._bindings.add(binding)
            return binding

    def host_array(self, name: str, shape: Shape | None = None) -> np.ndarray:
        """An uninitialised array for an input or output, in the host memory that suits the device best.

        The default shape is the declared one, or else the one last compiled or run.
        """
        declared = next((each for each in (*self.inputs, *self.outputs) if each.name == name), None)
        if declared is None:
            names = feeds.quoted(each.name for each in (*self.inputs, *self.outputs))
            raise InputError(f'the model has no input or output "{name}", only {names}')
        with self._lock, failures.driver_errors():
            queue = self._open().queue
            shape, dtype = feeds.known_shape(declared, {}) if shape is None else shape, declared.dtype
            if (shape is None and not declared.optional) or not dtype:
                port = self._catalogue.last_used().port(name)
                shape, dtype = port.shape if shape is None else shape, port.dtype
            return host_memory.empty(queue, feeds.as_shape(name, shape), dtype)

    def import_memory(self, fd: int, size: int) -> cl.Buffer:
        """Returns the first `size` bytes of a dma-buf, such as a camera's, as a buffer for `bind`. Nothing is copied.

        Keep the file descriptor open for as long as the buffer is in use.
        """
        with self._lock, failures.driver_errors():
            return imports.dma_buf(self._open().queue, fd, size)

    def stats(self) -> dict[str, Any]:
        """Launches and memory for the shapes last compiled or run. It needs no device."""
        with self._lock:
            self._check_open()
            entry = self._catalogue.last_used()
            return statistics(entry.exact().plan) | {"ranges": ranges.of_inputs(entry.program.plan)}

    def save(self, path: PathLike) -> None:
        """Writes every specialisation that the model holds to one artifact."""
        with self._lock:
            held = contents_of(self)
            artifact.write(path, held.signature, held.programs, held.memory_budget, held.layouts)

    def close(self) -> None:
        """Frees the model's memory now, and closes its bindings."""
        if forks.driver_inherited():  # The memory is the parent's to free.
            return
        with self._lock, ExitStack() as closing:  # A binding may still have a fault to report.
            self._closed = True
            closing.callback(self._release)
            for binding in list(self._bindings):
                closing.callback(binding.close)

    def _release(self) -> None:
        self._catalogue.clear()
        if self._workspace is not None:
            self._workspace.release()
        self._workspace = self._device = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        forks.refuse_pickling("a model")

    def __repr__(self) -> str:
        inputs, outputs = (feeds.quoted(each.name for each in side) for side in (self.inputs, self.outputs))
        return f"<texelc.Model from {inputs} to {outputs}>"

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("the model is closed")

    def _open(self) -> Workspace:
        """The device is first needed here, so a model for another machine compiles without a driver."""
        self._check_open()
        forks.check_driver()
        if self._workspace is None:
            self._workspace = Workspace(devices.select(self._device), self._memory_budget)
        return self._workspace

    def _session(self, entry: Entry) -> Session:
        if entry.session is None:
            entry.session = self._new_session(entry.program, entry.sizes)
            entry.inherited = []
        entry.session.resize(entry.sizes)
        return entry.session

    def _new_session(self, program: Program, sizes: Sizes) -> Session:
        (workspace := self._open()).check(program.plan, sizes)
        return Session(program, workspace, self._catalogue.progress, self._catalogue.signature.state)

    def _recover(self, entry: Entry, error: cl.Error | MemoryError) -> DeviceError:
        """Gives back what a failed run took, so that a smaller one can succeed."""
        entry.session = entry.batch_session = None
        self._open().release()
        return failures.translate(error.with_traceback(None))


def contents_of(model: Model) -> artifact.Contents:
    """Returns what an artifact of a model would hold."""
    model._check_open()
    (catalogue := model._catalogue).last_used()
    programs = tuple(entry.program for entry in catalogue.entries)
    return artifact.Contents(catalogue.signature, programs, model._memory_budget, catalogue.declared)


def load(path: PathLike, device: devices.DeviceChoice = None, *, progress: Progress | None = None) -> Model:
    """Opens an artifact that `Model.save` wrote. It holds kernel code: trust it as you would a program."""
    check_progress(progress)
    contents = artifact.read(path)
    queue = devices.select(device)
    workspace = Workspace(queue)
    for program in contents.programs:
        workspace.check(program.plan)
    catalogue = Catalogue(contents.signature, programs=contents.programs, declared=contents.layouts, progress=progress)
    return Model(catalogue, queue, contents.memory_budget)
