"""Tells which sizes an export is right for.

On its way to ONNX, PyTorch spells some ops out in a way that suits the example's sizes. It notes what it has assumed,
such as that a length is even, but the ONNX model does not check that. Dynamo's own guards do not cover it either.
"""

from collections.abc import Sequence
from typing import Any

import torch


def sizes_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the shapes of some tensors, and the integers among them, as one flat tuple."""
    return tuple(size for each in arguments for size in (each.shape if isinstance(each, torch.Tensor) else [each]))


class Assumptions:
    """It holds what an `ExportedProgram` has assumed about the sizes of its inputs."""

    def __init__(self, program: Any) -> None:
        names = {each.arg.name for each in program.graph_signature.input_specs if each.kind.name == "USER_INPUT"}
        sizes = sizes_of(
            [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
        )
        self._formulas = [each.node.expr if isinstance(each, torch.SymInt) else each for each in sizes]
        self._facts: list[Any] = []
        if shape_env := next((each.node.shape_env for each in sizes if isinstance(each, torch.SymInt)), None):
            checks = (each for listed in shape_env.deferred_runtime_asserts.values() for each in listed)
            facts = (shape_env.replace(each.expr) for each in (*shape_env.guards, *checks))
            # The others are about numbers that the model computes.
            self._facts = [each for each in facts if not any(map(shape_env.is_unbacked_symint, each.free_symbols))]

    def hold_for(self, sizes: Sequence[int]) -> bool:
        """Tells whether the export is right for inputs whose `sizes_of` are these."""
        pairs = list(zip(self._formulas, sizes, strict=True))
        values = {formula: size for formula, size in pairs if getattr(formula, "is_Symbol", False)}
        found = [formula if isinstance(formula, int) else formula.subs(values) for formula in self._formulas]
        return found == list(sizes) and all(fact.subs(values) == True for fact in self._facts)  # noqa: E712
