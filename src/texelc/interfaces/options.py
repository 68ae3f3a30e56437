"""Turns the options that other runtimes pass along into keywords of `texelc.compile`."""

import ast
import difflib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from texelc._compile import compile
from texelc.runtime.common.byte_counts import parse_size
from texelc.runtime.common.errors import OptionError

PROVIDER = "TexelcExecutionProvider"
TAKE_SMALL_PARTS = "take_small_parts"
"""This option of the provider turns its cost test off."""

_KEYWORDS = tuple(inspect.signature(compile).parameters)[1:]
_NOT_FOR_PROVIDER = {
    "custom_ops": "onnxruntime passes options as text",
    "progress": "onnxruntime passes options as text",
    "layouts": "onnxruntime's tensors are dense",
    "outputs": "the session decides what the outputs are",
}
_TEXTS = ("device", "target", "precision", "memory", "optimize", "tuning", "quantize")


def check_names(names: Collection[str], refused: Mapping[str, str], owner: str, own: Collection[str] = ()) -> None:
    """Raises for an option that is `refused`, or that is neither a keyword of `compile` nor one of the owner's own."""
    known = [name for name in (*_KEYWORDS, *own) if name not in refused]
    for name in names:
        if name in refused:
            raise OptionError(f'{owner} cannot take the option "{name}": {refused[name]}')
        if name not in known:
            near = [f'did you mean "{each}"?' for each in difflib.get_close_matches(str(name), known, 1)]
            raise OptionError(f'{owner} has no option "{name}": {"".join(near) or "it has " + ", ".join(known)}')


def parse_provider_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Returns the provider's options as values. onnxruntime has turned each into text with `str`."""
    check_names(given, _NOT_FOR_PROVIDER, PROVIDER, [TAKE_SMALL_PARTS])
    return {name: _parsed(name, str(value)) for name, value in given.items()}


def _parsed(name: str, text: str) -> Any:
    if text == "None":
        return None
    if name in _TEXTS or (name, text) == ("state", "auto"):
        return text
    if name.endswith("_budget"):
        return parse_size(text)
    if name == TAKE_SMALL_PARTS:
        if text.lower() not in ("0", "1", "false", "true"):
            raise OptionError(f"{name} is {text!r}: give True or False")
        return text.lower() in ("1", "true")
    try:
        return _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise OptionError(
            f"{name} is {text!r:.80}: give a list or a dict that holds only plain strings, numbers and ranges"
        ) from None


def _literal(node: ast.expr | None) -> Any:
    """Evaluates a Python literal, which may also hold ranges."""
    match node:
        case ast.Call(func=ast.Name(id="range"), args=bounds, keywords=[]):
            return range(*map(_literal, bounds))
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_literal, items))
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_literal, keys), map(_literal, values), strict=True))
        case ast.Constant(value=value):
            return value
    raise ValueError
