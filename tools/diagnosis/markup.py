"""Builds HTML and SVG in which every string is text, unless it is an element that this module made."""

import html
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from texelc.runtime.common.progress import printable


class Markup(str):
    """Text that is safe to put in a page as it is."""


Content: TypeAlias = str | int | float | Iterable["Content"]


def _render(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str | int | float):
        return html.escape(printable(f"{content:.2f}" if isinstance(content, float) else str(content)))
    return "".join(map(_render, content))


def tag(name: str, /, *content: Content, **attributes: str | float) -> Markup:
    """An element. In an attribute's name, `_` stands for `-`, and is dropped at the end."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{_render(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{pairs}>{_render(content)}</{name}>")


def lines(text: str) -> list[Content]:
    """Text that keeps its line breaks and tabs, where `tag` would show them escaped."""
    return [(line.expandtabs(), Markup("\n")) for line in text.splitlines()]


def table(header: Sequence[str], rows: Iterable[Sequence[Content]]) -> Markup:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", (tag("th", cell) for cell in header)), body)
