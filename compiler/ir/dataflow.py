"""The calls of `@main` once memory is explicit, and which of them write and read each memref."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from texelc.compiler.ir import ops
from texelc.compiler.ir.dispatch import CONSTANTS, Dispatch
from texelc.compiler.ir.module import body_of, callee_of, calls_in, functions, main_of, update_signature
from texelc.dialects import mem
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import dtype_of, shape_of


class Dataflow:
    """The calls of `@main` once memory is explicit, and who writes and reads each memref."""

    def __init__(self, module: ir.Module) -> None:
        self.main = main_of(module)
        self.calls = calls_in(self.main)
        called = {callee_of(call) for call in self.calls}
        self.dispatches = {name: Dispatch(op) for name, op in functions(module).items() if name in called}
        self.writers: dict[ir.Value, list[ir.OpView]] = defaultdict(list)
        self.readers: dict[ir.Value, list[tuple[ir.OpView, int]]] = defaultdict(list)
        for call in self.calls:
            dispatch = self.dispatch(call)
            for memory in self.results(call):
                self.writers[memory].append(call)
            for number in dispatch.reads.values():
                self.readers[call.operands[number]].append((call, number))

    def dispatch(self, call: ir.OpView) -> Dispatch:
        return self.dispatches[callee_of(call)]

    def results(self, call: ir.OpView) -> list[ir.Value]:
        """Returns the memory that receives each result of a call."""
        return [call.operands[number] for number in self.dispatch(call).writes.values()]

    def written(self, call: ir.OpView) -> ir.Value:
        """Returns the memory that receives the first result of a call."""
        dispatch = self.dispatch(call)
        return call.operands[dispatch.writes[dispatch.result]]

    def users(self, memory: ir.Value) -> list[ir.OpView]:
        return [*self.writers[memory], *(call for call, _ in self.readers[memory])]

    def temporaries(self) -> Iterator[tuple[ir.OpView, ir.Value]]:
        """Yields each call whose first result goes to memory of the compiler's own, with that memory."""
        for call in self.calls:
            if isinstance(self.written(call).owner, mem.AllocOp):
                yield call, self.written(call)

    def retype(self, memory: ir.Value, layout: Layout | None = None, dtype: str | None = None) -> None:
        """Changes how a memref is stored, in `@main` and in each dispatch that takes it."""
        type_ = mem.memref_type(shape_of(memory), dtype or dtype_of(memory), layout or mem.layout_of(memory))
        memory.set_type(type_)
        uses = [use for use in memory.uses if ops.name_of(use.owner) == "func.call"]
        for dispatch, number in {(self.dispatch(use.owner), use.operand_number) for use in uses}:
            dispatch.arguments[number].set_type(type_)
            update_signature(dispatch.function)

    def reorder(self, calls: Sequence[ir.OpView]) -> None:
        """Puts all the calls in this order, at the end of `@main`: after every allocation and constant."""
        terminator = body_of(self.main).operations[-1]
        for call in calls:
            call.move_before(terminator)
        self.calls = list(calls)


def first_calls(flow: Dataflow) -> dict[Dispatch, ir.OpView]:
    """Of the dispatches that need a schedule. A custom op brings its own kernel."""
    return {flow.dispatch(call): call for call in reversed(flow.calls) if not flow.dispatch(call).traits.is_custom}


def mark_constants(flow: Dataflow) -> None:
    """Tells the schedules which arguments they may pack as they like."""
    for dispatch, call in first_calls(flow).items():
        constants = [
            number for number in dispatch.reads.values() if isinstance(call.operands[number].owner, mem.PackOp)
        ]
        put(dispatch.function, CONSTANTS, constants)
