from dataclasses import replace
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from texelc.compiler.memory.allocator import Block, pack

LIMIT = 3000
lives = st.tuples(st.integers(0, 12), st.integers(0, 12)).map(sorted)
blocks = st.lists(st.builds(lambda *a: Block(*a[:2], *a[2]), st.integers(1, 1000), st.sampled_from([1, 64]), lives))
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@seeded
@given(blocks)
def test_live_blocks_are_aligned_and_apart(blocks):
    packing = pack(blocks, LIMIT)
    placed = list(zip(blocks, packing.places, strict=True))
    for block, (arena, offset) in placed:
        assert offset % block.alignment == 0 and offset + block.size <= packing.arenas[arena] <= LIMIT
    for (a, (home, start)), (b, (other, since)) in combinations(placed, 2):
        if home == other and a.first <= b.last and b.first <= a.last:
            assert start + a.size <= since or since + b.size <= start


@seeded
@given(blocks)
def test_the_size_depends_neither_on_order_nor_on_how_time_is_counted(blocks):
    slower = [replace(block, first=block.first**2 * 3, last=block.last**2 * 3 + 1) for block in reversed(blocks)]
    assert pack(slower, LIMIT).size == pack(blocks, LIMIT).size


def test_a_chain_takes_its_largest_pair():
    sizes = [5, 3, 4, 6, 2, 7, 1, 8]
    assert pack([Block(size, 1, time, time + 1) for time, size in enumerate(sizes)], LIMIT).size == 10
