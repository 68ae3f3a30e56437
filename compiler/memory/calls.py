"""A call together with its dispatch, for passes that change what the dispatch reads and writes."""

import math

from texelc.compiler.ir import ops
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import body_of, create_call, update_signature
from texelc.compiler.ir.rewriting import erase_unused
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.memory.value_ranges import of_constant
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import shape_of, tensor_type


class Call:
    """It must be the only call of its dispatch. New inputs and results take effect at `commit`."""

    def __init__(self, op: ir.OpView, dispatch: Dispatch) -> None:
        self.op, self.dispatch, self._operands = op, dispatch, list(op.operands)

    def memory(self, tensor: object) -> ir.Value | None:
        """Returns what a tensor of the dispatch is read from."""
        is_read = isinstance(tensor, ir.Value) and tensor in self.dispatch.reads
        return self.op.operands[self.dispatch.reads[tensor]] if is_read else None

    def constant(self, tensor: object) -> ir.Value | None:
        """Returns the constant that a tensor holds, if it is finite."""
        memory = self.memory(tensor)
        if memory is None or not isinstance(memory.owner, mem.PackOp):
            return None
        return memory.owner.input if math.isfinite(of_constant(memory.owner.input).magnitude) else None

    def _argument(self, memory: ir.Value) -> ir.Value:
        self._operands.append(memory)
        return body_of(self.dispatch.function).add_argument(memory.type, self.op.location)

    def read(self, memory: ir.Value) -> Tensor:
        """Gives the dispatch one more input, and returns it as floats at the insertion point."""
        return Tensor.of(mem.ReadOp(self._argument(memory), tensor_type(shape_of(memory), "float32")).output)

    def read_constant(self, constant: Tensor, dtype: str = "float32") -> Tensor:
        with ir.InsertionPoint(self.op):
            packed = mem.PackOp(constant.value, mem.memref_type(constant.shape, dtype, Layout())).output
        return self.read(packed)

    def write(self, tensor: Tensor) -> ir.Value:
        """Gives the dispatch one more result, and returns the new temporary that receives it."""
        with ir.InsertionPoint(self.op):
            memory = mem.AllocOp(mem.memref_type(tensor.shape, tensor.dtype, Layout())).output
        with ir.InsertionPoint(body_of(self.dispatch.function).operations[-1]):
            mem.WriteOp(tensor.value, self._argument(memory))
        return memory

    def commit(self, location: ir.Location) -> None:
        """Drops the arguments that the dispatch no longer uses, puts its results last, and replaces the call."""
        function = self.dispatch.function
        erase_unused(body := body_of(function))
        old = list(body.arguments)
        used = [(each, operand) for each, operand in zip(old, self._operands, strict=True) if ops.users(each)]
        used.sort(key=lambda pair: isinstance(ops.users(pair[0])[0], mem.WriteOp))
        for argument, _ in used:
            argument.replace_all_uses_with(body.add_argument(argument.type, function.location))
        for _ in old:
            body.erase_argument(0)
        update_signature(function)
        self._operands = [operand for _, operand in used]
        with ir.InsertionPoint(self.op), location:
            replacement = create_call(get(self.op, "callee"), self._operands)
        for name in self.op.attributes:
            replacement.attributes[name] = self.op.attributes[name]
        self.op.erase()
        self.op, self.dispatch = replacement, Dispatch(function)
