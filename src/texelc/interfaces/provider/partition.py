"""Cuts a graph into the parts that texelc runs, and says why each other node stays on the CPU.

Each part becomes one node of onnxruntime's graph, so no path may leave a part and come back to it, nor may two parts
each need the other. A node's *stage* counts how often the paths to it change between texelc and the CPU. Stages never
fall along a path, and they rise wherever it changes sides. So the connected nodes of one stage can safely be a part.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx

from texelc.interfaces.provider.costs import Costs
from texelc.interfaces.provider.graphs import reads_of
from texelc.interfaces.provider.support import element_types
from texelc.interfaces.tensors import DTYPES


@dataclass(frozen=True)
class Partition:
    """Nodes go by their positions in the graph."""

    parts: list[list[int]]
    left: dict[int, str]
    """These nodes stay on the CPU, each for a reason."""


class _Edges:
    """It knows which nodes of a graph write and read each value. The nodes must be in topological order."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = list(graph.node)
        constants = {each.name for each in graph.initializer}
        self.reads = [[name for name in reads_of(node) if name not in constants] for node in self.nodes]
        self.writer = {name: n for n, node in enumerate(self.nodes) for name in node.output if name}
        self.readers: dict[str, list[int]] = defaultdict(list)
        for n, names in enumerate(self.reads):
            for name in names:
                self.readers[name].append(n)
        self._outputs = {each.name for each in graph.output}

    def ports_of(self, part: list[int]) -> dict[str, list[int]]:
        """Returns each value that enters or leaves a part, with the part's nodes that touch it."""
        inside, ports = set(part), defaultdict(list)
        for n in part:
            for name in self.reads[n]:
                if self.writer.get(name) not in inside:
                    ports[name].append(n)
            for name in self.nodes[n].output:
                if name in self._outputs or not inside.issuperset(self.readers.get(name, ())):
                    ports[name].append(n)
        return ports


def _stages(edges: _Edges, left: Mapping[int, str]) -> list[int]:
    """Returns the stage of each node: an even one for texelc, and an odd one for the CPU."""
    stages: list[int] = []
    is_fixed: list[bool] = []
    for n, names in enumerate(edges.reads):
        latest = max((stages[edges.writer[name]] for name in names if name in edges.writer), default=0)
        stages.append(latest + (latest % 2 != (n in left)))
        is_fixed.append(n not in left and all(name in edges.writer and is_fixed[edges.writer[name]] for name in names))
    # What follows from weights alone, such as their DequantizeLinear, belongs with the node that needs it.
    for n in reversed(range(len(stages))):
        needing = [stages[reader] for name in edges.nodes[n].output for reader in edges.readers.get(name, ())]
        if is_fixed[n] and needing:
            stages[n] = min(needing) // 2 * 2
    return stages


def _groups(edges: _Edges, left: Mapping[int, str]) -> list[list[int]]:
    """Returns the groups of texelc's nodes that are in one stage, and are connected by the values that they touch."""
    stages, seen, groups = _stages(edges, left), set(left), []
    for first in range(len(stages)):
        if first in seen:
            continue
        seen.add(first)
        group, followed = [first], set[str]()
        for n in group:  # The list grows meanwhile.
            for name in {*edges.reads[n], *edges.nodes[n].output} - followed:
                followed.add(name)
                for other in (*edges.readers.get(name, ()), edges.writer.get(name, n)):
                    if other not in seen and stages[other] == stages[n]:
                        seen.add(other)
                        group.append(other)
        groups.append(sorted(group))
    return groups


def partition(
    graph: onnx.GraphProto, refusal: Callable[[onnx.NodeProto], str | None], *, take_small_parts: bool = False
) -> Partition:
    """Returns the largest parts that hold no refused node, less those that are too small to gain from the device."""
    edges, types = _Edges(graph), element_types(graph)
    left = {n: reason for n, node in enumerate(edges.nodes) if (reason := refusal(node))}
    while True:
        groups = _groups(edges, left)
        stuck = {
            n: f'"{name}" would pass between the CPU and the device, and is not a tensor of a type that can'
            for group in groups
            for name, touching in edges.ports_of(group).items()
            if types.get(name) not in DTYPES
            for n in touching
        }
        if not stuck:
            break
        left |= stuck
    costs, parts = Costs(graph), []
    for group in groups:
        saved, ports = costs.host_seconds([edges.nodes[n] for n in group]), edges.ports_of(group)
        if not any(edges.writer.get(name) in group for name in ports):
            left |= dict.fromkeys(group, "nothing reads its results")
        elif take_small_parts or saved > (spent := costs.handover_seconds(ports)):
            parts.append(group)
        else:
            times = f"about {1e6 * saved:.0f} µs on the CPU, and {1e6 * spent:.0f} µs to hand over"
            left |= dict.fromkeys(group, f"its part is too small: {times}")
    return Partition(parts, left)
