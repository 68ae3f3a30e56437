"""Symbolic indices against Python's integers, at every value of their variables."""

import itertools
import operator
from math import prod

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from texelc.compiler.builder import index as ix

settings = settings(derandomize=True, deadline=None, max_examples=150)

LANES = 4
RANGES = {"i": (0, 6), "j": (-3, 4), "k": (2, 9)}
SYMBOLS = {name: ix.variable(name, *ends) for name, ends in RANGES.items()} | {"lane": ix.lane(LANES)}
POINTS = np.array(list(itertools.product(*(range(low, high + 1) for low, high in RANGES.values()), range(LANES))))
NUMBERS = dict(zip(SYMBOLS, POINTS.T, strict=True))


def evaluate(index, numbers=NUMBERS):
    total = np.full(len(POINTS), index.constant)
    for atom, factor in index.terms:
        if atom.divisor:
            source = evaluate(atom.source, numbers)
            assert source.min() >= 0, "kernels divide without a sign"
            value = source // atom.divisor if atom.kind == "div" else source % atom.divisor
        else:
            value = numbers[atom.source or "lane"]
        total += factor * value
    return total


def _applied(function, left, right):
    return function(left[0], right[0]), function(left[1], right[1])


def _numbers(*values):
    return st.sampled_from([(value, value) for value in values])


def _compound(inner):
    return st.one_of(
        st.builds(_applied, st.sampled_from([operator.add, operator.sub]), inner, inner),
        st.builds(_applied, st.sampled_from([operator.add, operator.mul]), inner, _numbers(-7, -4, -1, 0, 2, 3, 4, 16)),
        st.builds(_applied, st.sampled_from([operator.floordiv, operator.mod]), inner, _numbers(1, 2, 3, 4, 6, 8, 12)),
    )


expressions = st.recursive(st.sampled_from([(SYMBOLS[name], NUMBERS[name]) for name in SYMBOLS]), _compound)
"""An index, and the same arithmetic done on integers."""
shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=4)


@settings
@given(expressions)
def test_simplifying_keeps_the_value_and_the_range_holds_it(expression):
    index, expected = expression
    assert (evaluate(index) == expected).all()
    assert index.low <= expected.min() and expected.max() <= index.high
    assert not index.is_multiple(4) or not (expected % 4).any()


@settings
@given(expressions, st.integers(0, LANES - 1))
def test_lanes(expression, which):
    index, by_lane = expression[0], expression[1].reshape(-1, LANES)
    assert (evaluate(index.at_lane(which))[::LANES] == by_lane[:, which]).all()
    assert index.lane_step is None or (np.diff(by_lane) == index.lane_step).all()


@settings
@given(expressions, st.integers(1, 12))
def test_bounds_hold_just_inside_the_shape(expression, size):
    index, expected = expression
    holds = np.all([np.ones(len(POINTS), bool), *(evaluate(bound) >= 0 for bound in ix.within([index], [size]))], 0)
    assert (holds == ((expected >= 0) & (expected < size))).all()


@settings
@given(expressions, st.sampled_from([2, 3, 4, 8]), st.integers(-9, 9), st.integers(-2, 2))
def test_an_address_of_a_quotient_and_its_remainder(expression, divisor, outer, inner):
    index, expected = expression
    for stride in (outer, inner * divisor):
        address = ix.address([index // divisor, index % divisor], [stride, inner])
        assert (evaluate(address) == expected // divisor * stride + expected % divisor * inner).all()


@settings
@given(shapes.flatmap(lambda shape: st.tuples(st.just(shape), st.permutations([*shape, 1]))))
def test_a_reshape_finds_the_same_element(pair):
    shape, to = pair
    flat = np.arange(len(POINTS)) % prod(shape)
    coords = ix.reshape(ix.unflatten(ix.variable("flat", 0, prod(shape) - 1), shape), shape, to)
    assert np.array_equal([evaluate(each, {"flat": flat}) for each in coords], np.unravel_index(flat, to))


def test_a_reshape_keeps_vectors_whole_beside_an_axis_of_one():
    head, query, column = ix.variable("head", 0, 20), ix.variable("query", 0, 15), ix.lane(8)
    assert ix.reshape([head, query, column], (21, 1, 13), (3, 7, 1, 13))[-1].key == column.key


def test_addresses_come_out_as_a_person_would_write_them():
    i, m = ix.variable("i", 0, 99), ix.variable("m", 0, 48)
    assert ((16 * i + ix.lane(16)) // 64).key == (i // 4).key
    assert ix.flatten(ix.unflatten(m, (7, 7)), (7, 7)).key == m.key
    assert ((4 * i + ix.lane(4)) % 8).lane_step == 1
    assert ix.within([m], [49]) == []
