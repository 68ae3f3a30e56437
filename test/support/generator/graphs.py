"""Draws a graph."""

import inspect

from support.generator import computed, elements, layers
from support.generator.builder import Builder
from support.generator.graph import Graph

FAMILIES = {
    name: family
    for file in (layers, elements, computed)
    for name, family in inspect.getmembers(file, inspect.isfunction)
    if family.__module__ == file.__name__ and not name.startswith("_")
}
"""Every public function of those files adds a few nodes to a `Builder`."""

_THEMES = (
    "conv conv conv depthwise depthwise pool activation activation binary binary batch_norm residual_block "
    "padded_conv grouped_conv concat clip global_pool partial_function resize run_of_layers run_of_layers upscale",
    "matmul matmul sibling_matmuls softmax norm spelled_out_norm spelled_out_gelu spelled_out_attention "
    "exported_attention gated_matmul "
    "binary binary activation transpose reshape reduce gather",
    "transpose transpose reshape reshape slice_ pad concat split tile expand binary function conv matmul pool reduce",
    "masked_rows masked_rows masked_elements computed_loop matmul softmax activation reduce concat transpose conv",
    "axes_together axes_together axes_together formula_of_sizes rounded_quotient flatten reduce transpose binary conv",
    " ".join(FAMILIES),
)


def graph_of(rng, names, limit):
    """One instance of each named family, in order, on tensors of at most `limit` elements."""
    builder = Builder(rng, limit)
    for name in names:
        any(builder.attempt(FAMILIES[name]) for _ in range(8))
    if not builder.nodes:
        builder.op("Relu", builder.input([builder.size()]))
    made = [value for node in builder.nodes for value in node.outputs]
    return Graph(tuple(builder.nodes), tuple(value for value in made if builder.chance(0.06)))


def random_graph(rng, limit=None):
    """Mostly the ops of one kind of model, since those are what the passes combine."""
    theme = rng.choice(_THEMES).split()
    names = [rng.choice(list(FAMILIES) if rng.random() > 0.85 else theme) for _ in range(rng.randint(1, 7))]
    return graph_of(rng, names, limit or rng.choice((600, 4000, 4000, 20000, 70000)))
