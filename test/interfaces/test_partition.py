"""The parts of random graphs can be fused, and are few."""

import graphlib

import numpy as np
import pytest
from onnx import TensorProto, helper

from texelc.interfaces.provider.partition import partition


def described(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [4])


def graph_of(nodes):
    made = [described(node.output[0]) for node in nodes]
    read = {name for node in nodes for name in node.input}
    outputs, inner = ([each for each in made if (each.name in read) == is_read] for is_read in (False, True))
    weight = helper.make_tensor("w", TensorProto.FLOAT, [4], [0] * 4)
    return helper.make_graph(nodes, "g", [described("x")], outputs, [weight], value_info=inner)


def parts_of(nodes):
    return partition(graph_of(nodes), lambda node: "refused" * (node.op_type == "Cpu"), take_small_parts=True)


@pytest.mark.parametrize("share", [0.05, 0.3, 0.6])
def test_fusing_the_parts_makes_no_cycle(share):
    for seed in range(60):
        rng, names, nodes = np.random.default_rng(seed), ["x", "w", "w"], []
        for n in range(30):
            inputs = [str(name) for name in rng.choice(names, rng.integers(1, 3))]
            nodes.append(helper.make_node("Cpu" if rng.random() < share else "Sum", inputs, [f"v{n}"]))
            names.append(f"v{n}")
        found = parts_of(nodes)
        assert set(found.left) == {n for n, node in enumerate(nodes) if node.op_type == "Cpu"}
        assert sorted([*found.left, *(n for part in found.parts for n in part)]) == list(range(30))
        fused = {f"v{n}": f"part {part[0]}" for part in found.parts for n in part}
        order = graphlib.TopologicalSorter()
        for node in nodes:
            own = fused.get(node.output[0], node.output[0])
            order.add(own, *({fused.get(name, name) for name in node.input} - {own}))
        order.prepare()  # It raises for a cycle.


def test_a_branch_on_the_cpu_does_not_cut_the_branch_beside_it():
    steps = [("Sum", "x", "a"), ("Cpu", "a", "b"), ("Sum", "a", "c"), ("Cpu", "c", "d"), ("Sum", "c", "e")]
    assert parts_of([helper.make_node(op, [x], [y]) for op, x, y in steps]).parts == [[0, 2, 4]]
