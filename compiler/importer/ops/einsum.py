"""Einsum, as transposes and matrix products from left to right."""

import operator
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import check, op
from texelc.compiler.importer.lowering.scalars import Scalar
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, reshape
from texelc.compiler.importer.ops.linear import multiply
from texelc.compiler.importer.ops.reductions import total

Label = str | int
"""A letter, or an axis under the ellipsis, counted from its end."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Factor:
    """No label repeats, and no axis has size 1."""

    value: Value
    labels: list[Label]

    def arranged(self, *groups: Sequence[Label]) -> Value:
        """With one axis for each group of labels. A label that is missing has size 1."""
        sizes = dict(zip(self.labels, self.value.shape, strict=True))
        order = [self.labels.index(label) for group in groups for label in group if label in sizes]
        shape = [prod(sizes.get(label, 1) for label in group) for group in groups]
        return reshape(values.transpose(self.value, order), shape)

    def summed(self, kept: Collection[Label]) -> "_Factor":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        value = total(self.value, axes) if axes else self.value
        return _Factor(value, [label for label in self.labels if label in kept])


def _labels(term: str, rank: int | None, spread: int = 0) -> list[Label]:
    """The labels of an operand of `rank` axes, or of the result, whose ellipsis has `spread` axes."""
    parts = _TERM.fullmatch(term)
    check(parts, f"{term!r} is not a term of an equation")
    before, ellipsis, after = parts.groups() if parts else ("", None, "")
    spread = spread if rank is None else rank - len(before + after)
    labels: list[Label] = [*before, *(range(-spread, 0) if ellipsis else ()), *after]
    check(rank in (None, len(labels)), f"the term {term!r} does not fit a tensor of {rank} axes")
    return labels


def _factor(value: Value, labels: list[Label], sizes: dict[Label, int]) -> _Factor:
    for label, size in zip(labels, value.shape, strict=True):
        check(size == 1 or sizes.setdefault(label, size) == size, f"the axes named {label!r} differ in size")
    long = [label for label, size in zip(labels, value.shape, strict=True) if size != 1]
    distinct = list(dict.fromkeys(long))
    value = reshape(value, [sizes[label] for label in long])

    def diagonal(at: list[Scalar], read: Reader) -> Scalar:
        return read(*(at[distinct.index(label)] for label in long))

    if distinct != long:
        value = values.indexed([sizes[label] for label in distinct], dtype_of(value), diagonal, value)
    return _Factor(value, distinct)


def _contract(lhs: _Factor, rhs: _Factor, kept: set[Label], sizes: dict[Label, int]) -> _Factor:
    lhs, rhs = lhs.summed({*kept, *rhs.labels}), rhs.summed({*kept, *lhs.labels})
    shared = [label for label in lhs.labels if label in rhs.labels]
    batch, inner = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in side.labels if label not in shared] for side in (lhs, rhs))
    outer = [[label] for label in batch]
    a, b = lhs.arranged(*outer, rows, inner), rhs.arranged(*outer, inner, columns)
    if dtype_of(a) != dtype_of(b):
        a, b = values.widened(a), values.widened(b)
    labels = [*batch, *rows, *columns]
    product = multiply(a, b) if inner else values.pointwise(operator.mul, a, b)
    return _Factor(reshape(product, [sizes[label] for label in labels]), labels)


@op("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    check(len(terms) == len(operands), f"{equation!r} has {len(terms)} terms, but there are {len(operands)} inputs")
    labelled = [_labels(term, len(operand.shape)) for term, operand in zip(terms, operands, strict=True)]
    uses = Counter(label for labels in labelled for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label in uses if isinstance(label, str) and uses[label] == 1))
    wanted = _labels(right, None, sum(isinstance(label, int) for label in uses))
    check(len(set(wanted)) == len(wanted) and uses.keys() >= set(wanted), f"{equation!r} has an invalid result")

    sizes: dict[Label, int] = {}
    result, *rest = (_factor(value, labels, sizes) for value, labels in zip(operands, labelled, strict=True))
    remaining = Counter(label for factor in rest for label in factor.labels)
    for factor in rest:
        remaining -= Counter(factor.labels)
        result = _contract(result, factor, {*wanted, *remaining}, sizes)
    return values.cast(result.summed(wanted).arranged(*([label] for label in wanted)), dtype_of(operands[0]))
