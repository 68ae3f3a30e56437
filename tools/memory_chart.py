"""Draws a memory plan as SVG: address against time, with the arenas and the pooled images one above the other."""

from collections.abc import Iterator
from itertools import accumulate

from texelc.compiler.anatomy import Anatomy, Block, Stored
from texelc.runtime.layouts import image_bytes
from texelc.runtime.sizes import format_size
from texelc.tools.markup import Content, Markup, lines, tag

KINDS = {"buffer": "buffer", "ring": "ring of rows", "texture": "texture", "weight": "streamed weight"}

_WIDTH, _HEIGHT = 1000, 420
_LEFT, _TOP, _BOTTOM = 150, 22, 38
_TEXT_HEIGHT = 13
_TICKS = 10


def describe(tensor: Stored) -> str:
    layout = tensor.layout
    parts = [f"{tensor.dtype}[{'×'.join(map(str, tensor.shape))}]"]
    if layout.is_texture:
        parts.append("in a texture of {}×{}".format(*layout.image_size(tensor.shape)))
    elif layout.strides:
        parts.append(f"with strides {list(layout.strides)}")
    elif layout.order:
        parts.append(f"in the order {list(layout.order)}")
    return " ".join([*parts, f"as a ring of {layout.ring} rows"] if layout.ring else parts)


class _Chart:
    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy, self._plan = anatomy, anatomy.program.plan
        self._homes = [(f"arena {number}", arena.size) for number, arena in enumerate(self._plan.arenas)]
        self._homes += [(f"image {number}", image_bytes(image)) for number, image in enumerate(self._plan.images)]
        self._starts = [0, *accumulate(size for _, size in self._homes)]
        # The stripes of a layer share its width, so that a long cascade does not crowd out the rest.
        widths = {step: 1 / len(layer.steps) for layer in anatomy.layers for step in layer.steps}
        self._times = [0.0, *accumulate(widths.get(step, 0.0) for step in range(len(self._plan.steps)))]

    def _x(self, step: int) -> float:
        return _LEFT + _WIDTH * self._times[step] / self._times[-1]

    def _y(self, address: float) -> float:
        return _TOP + _HEIGHT * (1 - address / self._starts[-1])

    def _rectangle(self, steps: range, addresses: range, kind: str, *title: str) -> Markup:
        x, y = self._x(steps.start), self._y(addresses.stop)
        size = {"width": self._x(steps.stop) - x, "height": max(self._y(addresses.start) - y, 0.75)}
        return tag("rect", tag("title", [lines(each) for each in title]), x=x, y=y, class_=kind, **size)

    def _block(self, block: Block) -> Markup:
        home = block.home + len(self._plan.arenas) * block.is_pooled
        start, layout = self._starts[home] + block.offset, block.tensor.layout
        kind = "ring" if layout.ring else "texture" if layout.is_texture else "buffer"
        if not block.is_pooled and self._plan.arenas[block.home].holds_weights:
            kind = "weight"
        return self._rectangle(
            range(block.first, block.last + 1),
            range(start, start + block.size),
            kind,
            ", ".join(block.nodes[:4]),
            describe(block.tensor),
            f"{format_size(block.size)} at {block.offset} in {self._homes[home][0]}",
            f"steps {block.first} to {block.last}",
        )

    def _cascades(self) -> Iterator[Content]:
        cascades: dict[int, list[int]] = {}
        for layer in self._anatomy.layers:
            if layer.cascade is not None:
                cascades.setdefault(layer.cascade, []).extend(layer.steps)
        for number, steps in cascades.items():
            span, label = range(min(steps), max(steps) + 1), f"cascade {number}"
            yield self._rectangle(span, range(self._starts[-1]), "cascade", f"{label}: {len(steps)} launches")
            left, right = self._x(span.start), self._x(span.stop)
            if right - left > len(label) * _TEXT_HEIGHT / 2:
                yield tag("text", label, x=(left + right) / 2, y=_TOP - 7, text_anchor="middle")

    def _axes(self) -> Iterator[Content]:
        labelled = self._y(0)
        yield tag("text", "0", x=_LEFT - 6, y=labelled + 4, text_anchor="end")
        for (name, size), end in zip(self._homes, self._starts[1:], strict=True):
            yield tag("line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=self._y(end), y2=self._y(end))
            if labelled - self._y(end) >= _TEXT_HEIGHT:
                labelled = self._y(end)
                yield tag("text", f"{name}: {format_size(size)}", x=_LEFT - 6, y=labelled + 4, text_anchor="end")
        layers = len(self._anatomy.layers)
        yield tag("line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=self._y(0), y2=self._y(0))
        for number in range(0, layers, -(-layers // _TICKS)):
            yield tag(
                "text", number, x=_LEFT + _WIDTH * (number + 0.5) / layers, y=self._y(0) + 15, text_anchor="middle"
            )
        yield tag("text", "time, in kernels", x=_LEFT + _WIDTH / 2, y=self._y(0) + 32, text_anchor="middle")

    def draw(self) -> Markup:
        return tag(
            "svg",
            self._cascades(),
            map(self._block, self._anatomy.blocks),
            self._axes(),
            viewBox=f"0 0 {_LEFT + _WIDTH + 20} {_TOP + _HEIGHT + _BOTTOM}",
            role="img",
            aria_label="The memory plan, as address against time",
        )


def memory_chart(anatomy: Anatomy) -> Markup:
    """For a plan that has at least one temporary."""
    return _Chart(anatomy).draw()
