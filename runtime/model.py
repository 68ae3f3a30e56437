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
from texelc.runtime.common import forks
from texelc.runtime.common.errors import DeviceError, InputError
from texelc.runtime.common.files import PathLike
from texelc.runtime.common.progress import Progress, chosen_progress
from texelc.runtime.entries import Entry, Values
from texelc.runtime.execute.runner import Miss
from texelc.runtime.execute.session import DeviceCopies, Session, Timing
from texelc.runtime.execute.status import Overflow
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import feeds, ranges
from texelc.runtime.format.files import artifact
from texelc.runtime.format.general import Sizes
from texelc.runtime.format.layouts import Shape, is_count
from texelc.runtime.format.pictures import Picture
from texelc.runtime.format.signature import Declared, Metadata
from texelc.runtime.opencl import devices, failures, host_memory, imports
from texelc.runtime.plan_set import PlanSet
from texelc.runtime.state import Journals, State, read_journals
from texelc.runtime.state_binding import StateBinding
from texelc.runtime.statistics import statistics

Feeds = Mapping[str, np.typing.ArrayLike]
Shapes = Mapping[str, Shape]
Find = Callable[[Shapes, Values], Entry]
T = TypeVar("T")
R = TypeVar("R")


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

    def __init__(self, plans: PlanSet, device: devices.DeviceChoice = None, memory_budget: int | None = None) -> None:
        self._plans = plans
        self._given = plans.signature.without_state()
        self._device = device
        self._memory_budget = memory_budget
        self._workspace: Workspace | None = None
        self._bindings: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._pools = batching.Pools()
        self._lock = plans.locks.running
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
        return self._plans.signature.metadata or Metadata()

    @property
    def pictures(self) -> dict[str, Picture]:
        """The picture of each input that takes frames. Its `to_frame` maps boxes back."""
        return {each.name: each.picture for each in self.inputs if each.picture}

    @property
    def has_state(self) -> bool:
        """Whether `run` needs a state from `new_state`."""
        return bool(self._plans.signature.state)

    @property
    def queue(self) -> cl.CommandQueue:
        """The queue that the model runs on. Memory to bind belongs in its context."""
        with self._lock:
            return self._open().queue

    def new_state(self) -> State:
        """Returns empty caches and zero recurrent state. One model serves any number of states."""
        if not self.has_state:
            raise InputError('the model has no state: compile it with state="auto", or with pairs of names')
        return State(self._plans.signature, self._lock)

    def run(
        self, inputs: Feeds, state: State | None = None, *, _copies: DeviceCopies | None = None
    ) -> dict[str, np.ndarray]:
        """Runs the model on host arrays, and returns new ones in the order of the graph's outputs."""
        return self._running(inputs, state, lambda session, arrays: session.run(arrays, copies=_copies), commits=True)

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
        with ExitStack() as held:
            for lock in (*(each._in_use for each in sorted(states, key=id)), self._lock):
                held.enter_context(lock)
            while True:
                members = []
                for own, state in zip(arrays, states, strict=True):
                    shapes = self._all_shapes({name: array.shape for name, array in own.items()}, state)
                    entry = self._plans.any_layout(shapes, own)
                    members.append(batching.Member(state, own, shapes, entry, entry.sizes))
                try:
                    self._run_members(members)
                    return [member.results for member in members]
                except Overflow as overflow:
                    failure = overflow
                for member in members:  # Alone, each finds all of its nodes that overflow.
                    self._running(member.arrays, member.state, partial(self._rehearse, member.state))
                self._plans.keep_in_fp32(failure, members[0].entry, members[0].shapes, lambda entry: None)

    def _run_members(self, members: Sequence[batching.Member]) -> None:
        """Runs one group after the other. The states advance only when the last has succeeded."""
        groups, commits = list(batching.grouped(members, self._plans)), []
        for group in groups:  # No other thread may get in between the groups, since it could move their pool.
            self._load(group.entry, group.sizes, is_batch=isinstance(group, batching.Group))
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
            group.prepare(session := self._session(entry, is_batch=True), workspace, self._pools)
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

    def _running(
        self, inputs: Feeds, state: State | None, work: Callable[[Session, Values], T], commits: bool = False
    ) -> T:
        """Calls `work` with a session that is ready for these inputs: with another if it must."""
        self._check_state(state)
        arrays = feeds.as_arrays(self._given, inputs)
        given = {name: array.shape for name, array in arrays.items()}
        return self._retrying(
            given, arrays, state, self._plans.any_layout, lambda session: work(session, arrays), commits
        )

    def _retrying(
        self,
        given: Shapes,
        values: Values,
        state: State | None,
        find: Find,
        work: Callable[[Session], T],
        commits: bool = False,
    ) -> T:
        """Holds the locks, and tries one plan after another while runs miss or overflow."""

        def rehearse(session: Session) -> None:
            work(session)
            self._undo(session, state)

        def attempt(entry: Entry, work: Callable[[Session], R]) -> R:
            self._load(entry, entry.sizes)
            return self._attempt(entry, shapes, state, work)

        with self._lock if state is None else state._in_use, self._lock:
            shapes = self._all_shapes(given, state)
            entry = find(shapes, values)
            misses: list[tuple[Entry, Miss]] = []
            while True:
                try:
                    result = attempt(entry, work)
                    if state is not None and commits:
                        state._commit()
                    return result
                except Miss as miss:
                    misses.append((entry, miss))
                    failure: Miss | Overflow = miss
                except Overflow as overflow:
                    failure = overflow
                if isinstance(failure, Miss):
                    entry = self._plans.after_misses(misses, shapes, values)
                else:
                    self._plans.keep_in_fp32(failure, entry, shapes, lambda each: attempt(each, rehearse))
                    entry, misses = find(shapes, values), []

    def _all_shapes(self, given: Shapes, state: State | None) -> Shapes:
        """Returns the shapes of the caller's inputs, and those of the state."""
        self._check_open()
        forks.check_driver()
        if state is None:
            return given
        return state._shapes(given, [each.request.shapes for each in self._plans.entries if each.pinned])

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
            session.resize(entry.sizes)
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
        return read_journals(self._open().queue, self._plans.signature.state, session)

    def _check_state(self, state: State | None, is_needed: bool = False, call: str = "run") -> None:
        if state is None and self.has_state and not is_needed:
            raise InputError(f"the model has state: pass state=model.new_state() to {call}")
        if (state is not None or is_needed) and not (isinstance(state, State) and state._lock is self._lock):
            raise InputError(f"state must come from this model's new_state(), but is {state!r:.80}")

    def specialise(self, inputs: Feeds, *, shapes: Mapping[str, Sequence[int | range]] | None = None) -> None:
        """Compiles for inputs like these, and keeps the plan for `save`. It needs no device.

        Only an input whose value decides the plan needs an array. For the others, a shape is enough, and a
        size in it may be a range.
        """
        signature = self._plans.signature
        arrays = feeds.as_arrays(signature, inputs, complete=False)
        feeds.check_known(shapes or {}, signature.inputs, "input")
        complete = ranges.completed(signature, feeds.with_shapes_of(arrays, shapes or {}))
        with self._lock:
            self._check_open()
            self._plans.pin(complete, arrays)

    def bind(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        *,
        state: State | None = None,
        allow_copies: bool = True,
    ) -> Binding:
        """Binds the caller's memory once, for many runs. Nothing is enqueued until `Binding.run`.

        Each value is a `pyopencl.array.Array`, a `cl.Buffer`, a `cl.Image`, a `texelc.View` or a numpy
        array. Each run advances `state`. Without `allow_copies`, a numpy array that the device cannot use in place is
        an error.
        """
        self._check_state(state, call="bind")
        with self._lock if state is None else state._in_use, self._lock, failures.driver_errors():
            workspace, with_state = self._open(), partial(self._all_shapes, state=state)
            entry, tensors = caller_memory.match(self._plans, workspace, inputs, outputs, with_state)
            arguments = BoundPlan(self._plans, entry), workspace, tensors, (inputs, outputs), allow_copies
            try:
                binding = (
                    Binding(*arguments) if state is None else StateBinding(partial(self._run_bound, state), *arguments)
                )
            except (cl.Error, MemoryError) as error:
                raise self._recover(entry, error) from None
            self._check_open()
            self._bindings.add(binding)
            return binding

    def _run_bound(self, state: State, like: Entry, given: Shapes, work: Callable[[Session], T]) -> T:
        def find(shapes: Shapes, values: Values) -> Entry:
            return self._plans.laid_out(shapes, values, like.layouts)

        return self._retrying(given, like.request.values, state, find, work, commits=True)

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
                port = self._plans.last_used().port(name)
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
            self._plans.complete()
            self._check_open()
            entry = self._plans.last_used()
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
        self._plans.clear()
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

    def _session(self, entry: Entry, is_batch: bool = False) -> Session:
        if (session := entry.batch_session if is_batch else entry.session) is None:
            program = self._plans.batched(entry) if is_batch else entry.program
            session = Session(program, self._open(), self._plans.progress, self._plans.signature.state)
            setattr(entry, "batch_session" if is_batch else "session", session)
        return session

    def _load(self, entry: Entry, sizes: Sizes, is_batch: bool = False) -> None:
        """Builds what a run of an entry needs at some sizes. Other threads may run meanwhile."""
        own, locks = entry.sizes, self._plans.locks
        try:
            if not (session := self._session(entry, is_batch)).is_loaded(sizes):
                with locks.preparing(), locks.others_running():
                    session.load(sizes)
                self._check_open()
                entry.sizes, entry.inherited = own, []
        except (cl.Error, MemoryError) as error:
            raise self._recover(entry, error) from None

    def _recover(self, entry: Entry, error: cl.Error | MemoryError) -> DeviceError:
        """Gives back what a failed run took, so that a smaller one can succeed."""
        entry.session = entry.batch_session = None
        self._open().release()
        return failures.translate(error.with_traceback(None))


def contents_of(model: Model) -> artifact.Contents:
    """Returns what an artifact of a model would hold."""
    model._check_open()
    (plans := model._plans).complete()
    plans.last_used()
    programs = tuple(entry.program for entry in plans.entries)
    return artifact.Contents(plans.signature, programs, model._memory_budget, plans.declared)


def load(path: PathLike, device: devices.DeviceChoice = None, *, progress: Progress | None = None) -> Model:
    """Opens an artifact that `Model.save` wrote. It holds kernel code: trust it as you would a program."""
    progress = chosen_progress(progress)
    contents = artifact.read(path)
    queue = devices.select(device)
    workspace = Workspace(queue)
    for program in contents.programs:
        workspace.check(program.plan)
    return Model(
        PlanSet(contents.signature, contents.programs, contents.layouts, progress), queue, contents.memory_budget
    )
