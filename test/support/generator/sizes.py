"""Opens some axes of a graph's inputs, and draws sizes that the general plan for them claims to serve."""

from contextlib import suppress

from support.generator.graph import Rejected
from texelc.runtime.format import general
from texelc.runtime.format.plan import Request
from texelc.runtime.sizes.dim import symbol
from texelc.runtime.sizes.formulas import substituted


def open_request(rng, graph, layouts):
    """Axes of one size mostly open together. The import finds out which of them the graph ties to each other."""
    chosen, shapes, example = {}, {}, {}
    for name, array in graph.feeds.items():
        shape = list(array.shape)
        for axis, size in enumerate(shape):
            if chosen.setdefault(size, rng.random() < 0.6):
                label = f"n{size}" if rng.random() < 0.7 else f"{name}_{axis}"
                low = 1 if size % 3 else size // 3
                shape[axis], example[label] = symbol(label, low, size + 3 + size % 11), size
        shapes[name] = tuple(shape)
    return Request(shapes, layouts=layouts, example=example)


def resized_graphs(rng, graph, plan):
    """Yields the graph at the plan's least and greatest sizes, and at some between."""
    symbols = general.symbols_of(plan)
    drawn = [[rng.randint(each.low, each.high) for each in symbols] for _ in range(2)]
    for values in ([each.low for each in symbols], [each.high for each in symbols], *drawn) if symbols else ():
        sizes = {each.name: value for each, value in zip(symbols, values, strict=True)}
        shapes = {port.name: substituted(port.shape, sizes) for port in plan.inputs}
        if general.Fit(plan).sizes(shapes):
            with suppress(Rejected):
                yield graph.resized(shapes)
