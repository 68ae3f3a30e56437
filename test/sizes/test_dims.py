"""The algebra of run-time sizes, against plain integers at every value of the symbols."""

import itertools
import operator
import random

import pytest

from texelc.compiler.builder.index import Index, flatten, reshape, unflatten, variable, within
from texelc.runtime.sizes.dim import NotGeneral, at, is_long, larger, lower, symbol, text_of, upper
from texelc.runtime.sizes.formulas import parse

a, b, c = symbol("a", 1, 7), symbol("b", 2, 5), symbol("c", 0, 3)
EVERY = [dict(zip("abc", each, strict=True)) for each in itertools.product(range(1, 8), range(2, 6), range(4))]


def draw_size(rng, depth):
    """Returns a formula, and a function that computes it with ints."""
    if not depth:
        name = rng.choice(["a", "b", "c", rng.randint(-3, 9)])
        return globals().get(name, name), lambda values: values.get(name, name)
    (lhs, left), (rhs, right) = draw_size(rng, depth - 1), draw_size(rng, rng.randrange(depth))
    operations = [operator.add, operator.sub, operator.mul] + [operator.floordiv, operator.mod] * 2 * (lower(rhs) > 0)
    operation = rng.choice(operations)
    return operation(lhs, rhs), lambda values: operation(left(values), right(values))


def test_formulas_have_the_values_and_bounds_of_plain_arithmetic():
    rng = random.Random(0)
    for _ in range(600):
        size, plain = draw_size(rng, 3)
        assert text_of(parse(text_of(size))) == text_of(size)
        for values in rng.sample(EVERY, 20):
            assert lower(size) <= at(size, values) == plain(values) <= upper(size), (size, values)


def value_of(index, values):
    def atom_value(atom):
        if atom.kind == "var":
            return values[atom.source]
        return divmod(value_of(atom.source, values), at(atom.divisor, values))[atom.kind == "mod"]

    return at(index.constant, values) + sum(atom_value(atom) * at(factor, values) for atom, factor in index.terms)


def test_indices_with_open_factors_and_divisors_keep_their_values_and_bounds():
    rng = random.Random(1)
    sizes = [2, 3, 4, a, b, a * b, 4 * a, (a + 1) // 2, a + c]
    for _ in range(600):
        extents = {name: rng.choice(sizes) for name in "xy"}
        steps = [(rng.choice("+-*/%"), rng.choice(sizes), rng.choice("xy")) for _ in range(4)]

        def compute(variables, size_of):
            result = variables["x"]
            for kind, size, name in steps:
                if kind in "+-":
                    result = result * size_of(size) + variables[name] if kind == "+" else result - size_of(size)
                else:
                    result = {"*": operator.mul, "/": operator.floordiv, "%": operator.mod}[kind](result, size_of(size))
            return result

        index = compute({name: variable(name, 0, size - 1) for name, size in extents.items()}, lambda size: size)
        for values in rng.sample(EVERY, 10):
            values = values | {name: rng.randrange(at(size, values)) for name, size in extents.items()}
            expected = compute(values, lambda size: at(size, values))
            assert at(index.least, values) <= value_of(index, values) == expected <= at(index.most, values), steps


def test_the_sizes_of_layers_come_out_in_one_form():
    height = symbol("height", 1, 1024)
    halved = (height + 2 - 3) // 2 + 1
    assert halved == -(-height // 2) == (height + 6 - 7) // 2 + 1
    assert (halved - 1) // 2 + 1 == (height + 3) // 4
    assert a * halved * 384 // (12 * a) == 32 * halved
    assert lower(height - (2 * halved - 1)) == 0


def test_an_address_through_open_axes_needs_no_division_and_no_test():
    shape = a, (b + 1) // 2, a + c
    row = variable("row", 0, a * shape[1] * shape[2] - 1)
    coords = unflatten(row, shape)
    assert flatten(coords, shape).key == row.key
    assert within(coords, shape) == []
    split = reshape([*coords, Index()], (*shape, 6), (a, shape[1] * shape[2], 2, 3))
    assert flatten(split, (a, shape[1] * shape[2], 2, 3)).key == (row * 6).key


def test_what_the_bounds_leave_open_is_refused():
    assert a < 8 and is_long(a) and larger(0, c) == c
    for question in (
        lambda: a > 1,
        lambda: a < 5,
        lambda: a < b,
        lambda: range(a),
        lambda: a * 0.5,
        lambda: a // (c - 1),
    ):
        with pytest.raises(NotGeneral):
            question()


@pytest.mark.parametrize("text", ["", "a", "a[3:1]", "1.5", "2**a[1:2]", "1//(a[0:2]-2)", "print(1)", "(" * 5000])
def test_other_text_is_no_formula(text):
    with pytest.raises(ValueError, match="no formula"):
        parse(text)


def test_a_formula_is_read_back_whose_divisor_is_positive_only_where_the_plan_runs():
    assert parse("7//(2*a[0:9]-2)").at({"a": 2}) == 3
