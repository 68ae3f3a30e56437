"""Draws a memory plan as SVG: address against time, with the arenas and the pooled images one above the other."""

from collections.abc import Iterator
from itertools import accumulate

from texelc.compiler.explain import Block, Explanation, Stored
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.format.layouts import image_bytes
from texelc.runtime.format.steps import unchained
from texelc.tools.diagnosis.markup import Content, Markup, lines, tag

KINDS = {"buffer": "buffer", "ring": "ring of rows", "texture": "texture", "weight": "streamed weight"}

_WIDTH, _HEIGHT = 1000, 420
_LEFT, _TOP, _BOTTOM = 150, 22, 38
_TEXT_HEIGHT, _LETTER_WIDTH, _TAB_HEIGHT = 13, 8, 18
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


def _home(block: Block) -> str:
    return f"{'image' if block.is_pooled else 'arena'} {block.home}"


class _Chart:
    def __init__(self, explanation: Explanation, of_weights: bool) -> None:
        self._explanation, self._plan = explanation, explanation.program.plan
        self._of_weights, self._height = of_weights, _HEIGHT // 2 if of_weights else _HEIGHT
        arenas, images = enumerate(self._plan.arenas), enumerate(() if of_weights else self._plan.images)
        self._sizes = {f"arena {number}": each.size for number, each in arenas if each.holds_weights == of_weights}
        self._sizes |= {f"image {number}": image_bytes(each) for number, each in images}
        self._starts = dict(zip(self._sizes, accumulate(self._sizes.values(), initial=0), strict=False))
        self.total = sum(self._sizes.values())
        # The stripes of a layer share its width, so that a long cascade does not crowd out the rest.
        widths = {step: 1 / len(layer.steps) for layer in explanation.layers for step in layer.steps}
        self._times = [0.0, *accumulate(widths.get(step, 0.0) for step in range(len(unchained(self._plan))))]

    def _x(self, step: int) -> float:
        return _LEFT + _WIDTH * self._times[step] / self._times[-1]

    def _y(self, address: float) -> float:
        return _TOP + self._height * (1 - address / self.total)

    def _rectangle(self, steps: range, addresses: range, kind: str, *title: str) -> Markup:
        x, y = self._x(steps.start), self._y(addresses.stop)
        size = {"width": self._x(steps.stop) - x, "height": max(self._y(addresses.start) - y, 0.75)}
        return tag("rect", tag("title", [lines(each) for each in title]), x=x, y=y, class_=kind, **size)

    def _block(self, block: Block) -> Markup:
        start, layout = self._starts[_home(block)] + block.offset, block.tensor.layout
        kind = "weight" if self._of_weights else "ring" if layout.ring else "texture" if layout.is_texture else "buffer"
        return self._rectangle(
            range(block.first, block.last + 1),
            range(start, start + block.size),
            kind,
            ", ".join(block.nodes[:4]),
            describe(block.tensor),
            f"{format_size(block.size)} at {block.offset} in {_home(block)}",
            f"steps {block.first} to {block.last}",
        )

    def _cascades(self) -> Iterator[Content]:
        cascades: dict[int, list[int]] = {}
        for layer in self._explanation.layers:
            if layer.cascade is not None:
                cascades.setdefault(layer.cascade, []).extend(layer.steps)
        for number, steps in cascades.items():
            span, label = range(min(steps), max(steps) + 1), f"cascade {number}"
            title = f"{label}: {len(steps)} launches"
            yield self._rectangle(span, range(self.total), "cascade", title)
            # Boxes may hide all of the shade, so it has a tab above them.
            left, right = self._x(span.start), self._x(span.stop)
            place = {"x": left, "y": _TOP - _TAB_HEIGHT, "width": right - left, "height": _TAB_HEIGHT}
            yield tag("rect", tag("title", title), class_="cascade", **place)
            for text in [each for each in (label, str(number)) if right - left > len(each) * _LETTER_WIDTH][:1]:
                yield tag("text", text, x=(left + right) / 2, y=_TOP - 5, text_anchor="middle")

    def _axes(self) -> Iterator[Content]:
        labelled = self._y(0)
        yield tag("text", "0", x=_LEFT - 6, y=labelled + 4, text_anchor="end")
        for name, size in self._sizes.items():
            end = self._starts[name] + size
            yield tag("line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=self._y(end), y2=self._y(end))
            if labelled - self._y(end) >= _TEXT_HEIGHT:
                labelled = self._y(end)
                yield tag("text", f"{name}: {format_size(size)}", x=_LEFT - 6, y=labelled + 4, text_anchor="end")
        layers = len(self._explanation.layers)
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
            (self._block(block) for block in self._explanation.blocks if _home(block) in self._sizes),
            self._axes(),
            viewBox=f"0 0 {_LEFT + _WIDTH + 20} {_TOP + self._height + _BOTTOM}",
            role="img",
            aria_label="The memory plan, as address against time",
        )


def memory_charts(explanation: Explanation) -> list[Markup]:
    """One for the temporaries and one for the streamed weights, where the plan has any."""
    return [chart.draw() for of_weights in (False, True) if (chart := _Chart(explanation, of_weights)).total]
