"""Opens some axes of a graph's inputs, and draws other sizes to run it at."""

from contextlib import suppress
from math import prod

from support.generator.graph import Rejected
from texelc.runtime.format import general
from texelc.runtime.format.request import Request
from texelc.runtime.sizes.dim import symbol
from texelc.runtime.sizes.formulas import substituted

_LARGE_BOUNDS = (512, 2048, 4096, 1 << 16, 1 << 20)
"""Two or three of these multiply past 2³¹."""
_MOST_ELEMENTS = 1 << 19


def open_request(rng, graph, layouts, is_wide=False):
    """Axes of one size mostly open together. The import finds out which of them the graph ties to each other."""
    chosen, shapes, example = {}, {}, {}
    for name, array in graph.feeds.items():
        shape = list(array.shape)
        for axis, size in enumerate(shape):
            if chosen.setdefault(size, rng.random() < (0.85 if is_wide else 0.6)):
                label = f"n{size}" if rng.random() < 0.7 else f"{name}_{axis}"
                low = 1 if size % 3 else size // 3
                high = size + (_LARGE_BOUNDS[size % 5] if is_wide else 3 + size % 11)
                shape[axis], example[label] = symbol(label, low, high), size
        shapes[name] = tuple(shape)
    return Request(shapes, layouts=layouts, example=example)


def _is_small(shapes):
    return all(prod(shape) <= _MOST_ELEMENTS for shape in shapes.values())


def resized_graphs(rng, graph, plan):
    """Yields the graph at the plan's least and greatest sizes, at some between, and with one axis long."""
    symbols = general.symbols_of(plan)
    drawn = [[rng.randint(each.low, min(each.high, each.low + 40)) for each in symbols] for _ in range(2)]
    long = rng.choice(symbols) if symbols else None
    drawn.append([min(each.high, rng.randint(300, 70_000) if each is long else each.low + 1) for each in symbols])
    for values in ([each.low for each in symbols], [each.high for each in symbols], *drawn) if symbols else ():
        sizes = {each.name: value for each, value in zip(symbols, values, strict=True)}
        shapes = {port.name: substituted(port.shape, sizes) for port in plan.inputs}
        if _is_small(shapes) and general.Fit(plan).sizes(shapes):
            with suppress(Rejected):
                yield graph.resized(shapes)


def sequence_of(rng, graph, count=3):
    """Returns the graph at a few other shapes, as one model may meet them in turn. Equal sizes change together."""
    sizes, graphs = sorted({size for array in graph.feeds.values() for size in array.shape}), []
    for _ in range(12 * count if sizes else 0):
        changed = {size: rng.choice((1, 2, 3, 7, 20, 33, 300, 5000)) for size in sizes if rng.random() < 0.6}
        shapes = {name: tuple(changed.get(n, n) for n in array.shape) for name, array in graph.feeds.items()}
        if changed and len(graphs) < count and _is_small(shapes):
            with suppress(Rejected):
                graphs.append(graph.resized(shapes))
    return graphs
