"""What the op families draw from: sizes, operands and constants."""

import itertools
from math import prod

import numpy as np
from onnx import helper

from support.generator.graph import Graph, Node, Rejected, Value, is_fair, is_on_grid

_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 16, 16, 17, 20, 24, 32, 33, 48, 64, 70, 130)
_EXACT_OPS = frozenset(
    """Abs Add Cast Clip Concat Conv ConvTranspose CumSum DepthToSpace Einsum Expand Flatten Gather GatherElements
    GatherND GlobalMaxPool Identity MatMul Max MaxPool Min Mul Neg Pad ReduceMax ReduceMin ReduceSum Relu Reshape
    ReverseSequence ScatterElements ScatterND Slice SpaceToDepth Split Squeeze Sub Sum Tile Transpose Trilu
    Unsqueeze Where""".split()  # noqa: SIM905
)
"""On small multiples of a power of two, these round nothing in whatever order they add."""


class Builder:
    def __init__(self, rng, limit):
        self.rng, self.limit = rng, limit
        """A `random.Random`, and the most elements of a tensor."""
        self.nodes, self.values = [], []
        self._data = np.random.default_rng(rng.randrange(1 << 16))
        self._on_grid = self.chance(0.4)
        self._names = itertools.count()

    def chance(self, probability):
        return self.rng.random() > 1 - probability

    def choice(self, *options):
        return self.rng.choice(options)

    def integer(self, low, high):
        return self.rng.randint(low, high)

    def integers(self, count, low, high):
        return [self.integer(low, high) for _ in range(count)]

    def size(self):
        return self.rng.choice(_SIZES)

    def shape(self, rank):
        shape = [self.size() for _ in range(rank)]
        if rank > 2:
            shape[0] = self.choice(1, 1, 1, 2, 3)
        while prod(shape) > self.limit // 2:
            axis = shape.index(max(shape))
            shape[axis] = (shape[axis] + 1) // 2
        return shape

    def axis(self, value):
        """Counted from either end."""
        return self.integer(-value.rank, value.rank - 1)

    def axes(self, value):
        return self.rng.sample(range(value.rank), self.integer(1, value.rank))

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.chance(0.4):
            return list(shape)
        return [self.choice(size, 1) for size in shape[self.integer(0, len(shape)) :]]

    def _source(self, array, **kind):
        if array.size > 8 * self.limit:
            raise Rejected("too large an operand")
        return Value(f"{'c' if kind else 'x'}{next(self._names)}", array, is_on_grid(array), **kind)

    def parameter(self, content, dtype=np.int64):
        return self._source(np.array(content, dtype), constant=True, parameter=True)

    def number(self, content):
        return self._source(np.array(content, np.float32), constant=True)

    def _floats(self, shape, scale, exact):
        array = self._data.standard_normal(shape)
        if exact or self._on_grid:
            array, scale = np.round(array * 4) / 4, 2.0 ** round(np.log2(scale))
        return np.array(array * scale, np.float32)

    def weight(self, shape, fan_in=1):
        """Mostly a constant."""
        array = self._floats(shape, fan_in**-0.5, exact=False)
        return self._source(array) if self.chance(0.12) else self._source(array, constant=True)

    def positive(self, shape):
        return self.number(self._data.uniform(0.5, 2, shape))

    def ints(self, shape, low, high, dtype=np.int64):
        """An input or a constant, with both bounds included."""
        return self.given(np.array(self._data.integers(low, high + 1, shape), dtype))

    def codes(self, shape):
        """A constant of 8-bit integers."""
        return self._source(np.array(self._data.integers(-8, 8, shape), np.int8), constant=True)

    def long_input(self):
        """An input with one axis as long as the limit allows, and a mean that is far from zero."""
        shape = self.integers(self.integer(0, 2), 1, 3)
        shape.insert(axis := self.integer(0, len(shape)), self.limit // prod(shape) - self.integer(0, 9))
        self.values.append(self._source(self._floats(shape, 0.125, exact=False) + 1))
        return self.values[-1], axis

    def given(self, array):
        return self._source(array) if self.chance(0.5) else self._source(array, constant=True)

    def input(self, shape, exact=False):
        self.values.append(self._source(self._floats(shape, 1, exact)))
        return self.values[-1]

    def _known(self, fits):
        """Mostly the newest value that fits, so that chains form, but branches too."""
        fitting = [value for value in reversed(self.values) if fits(value)]
        return fitting and (self.rng.choice(fitting) if self.chance(0.3) else fitting[0])

    def pick(self, low=0, high=5, exact=False):
        """An fp32 tensor of a rank from `low` to `high`."""

        def fits(value):
            return value.array.dtype == np.float32 and low <= value.rank <= high and value.exact >= exact

        rank = min(max(self.choice(4, 4, 3, 3, 2, 2, 1, 5, 0), low), high)
        return self._known(fits) or self.input(self.shape(rank), exact)

    def partner(self, value, exact=False):
        """A tensor that broadcasts to `value`: an earlier one, as in a residual block, or a new one."""

        def fits(other):
            sizes = zip(other.shape[::-1], value.shape[::-1], strict=False)
            alike = other.array.dtype == value.array.dtype and other.exact >= exact and other is not value
            return alike and other.rank <= value.rank and all(size in (1, whole) for size, whole in sizes)

        if self.chance(0.6) and (known := self._known(fits)):
            return known
        shape = self.broadcastable(value.shape)
        return self.input(shape, exact) if exact else self.weight(shape)

    def op(self, op_type, *operands, results=1, stepwise=False, **attributes):
        """Adds a node, and returns its one result or a list of them. An operand may be None."""
        names = [f"v{next(self._names)}" for _ in range(results)]
        inputs = [value for value in operands if value is not None]
        proto = helper.make_node(op_type, [value.name if value else "" for value in operands], names, names[0])
        proto.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        node = Node(proto, inputs, stepwise)
        exact = stepwise or (op_type in _EXACT_OPS and all(value.exact for value in inputs))
        for name, array in zip(names, node.evaluate([value.array for value in inputs]), strict=True):
            if not is_fair(array, self.limit):
                raise Rejected(f"{op_type}: too large a result")
            node.outputs.append(Value(name, array, exact and is_on_grid(array)))
        self.nodes.append(node)
        self.values += node.outputs
        return node.outputs[0] if results == 1 else node.outputs

    def graph(self):
        return Graph(tuple(self.nodes))

    def attempt(self, family):
        """Adds the nodes of a family, or none of them. Returns whether it did."""
        nodes, values = len(self.nodes), len(self.values)
        try:
            family(self)
        except Rejected:
            del self.nodes[nodes:], self.values[values:]
        return len(self.nodes) > nodes
