"""Lets a user's kernel take sizes that are known only at run time.

Each symbol becomes one more parameter of the kernel, and the macros that hold a size expand to a formula of those. So
such a macro can stand only where a variable of the kernel can.
"""

import re

from texelc.dialects.custom import COMMENT, Definition
from texelc.runtime.sizes.dim import NotGeneral, Symbol, is_open, symbols_in
from texelc.runtime.sizes.formulas import dims_in

_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)((?:\\\n|.)*)", re.MULTILINE)
_NEEDS_CONSTANT = re.compile(
    r"^[ \t]*#(?:\\\n|.)*"  # any other directive
    r"|\b(?!return\b|else\b)\w+[ \t*]+\w+\s*(?:\[[^;\]]*\]\s*)+(?:;|=\s*\{|,\s*\w+\s*\[)"  # the declaration of an array
    r"|\bcase\b[^:]*|\b(?:__)?constant\b[^;]*",
    re.MULTILINE,
)


def symbols_of(definition: Definition) -> list[Symbol]:
    """Returns the symbols that a kernel takes after its own parameters."""
    return symbols_in(dims_in(definition))


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: re.sub(r".", " ", match[0]), text)


def _closing(code: str, start: int, brackets: str) -> int:
    """Returns the position of the bracket that closes the first one from `start`."""
    depth = 0
    for match in re.compile(f"[{re.escape(brackets)}]").finditer(code, start):
        depth += 1 if match[0] == brackets[0] else -1
        if not depth:
            return match.start()
    raise NotGeneral("the brackets of its kernel do not match")


def _kernel_span(definition: Definition) -> tuple[int, int]:
    """Returns where the kernel's parameters end, and where its body does."""
    code = _blanked(_DEFINE, _blanked(COMMENT, definition.source))
    heads = list(re.finditer(rf"\b{definition.kernel}\s*\(", code))
    if len(heads) != 1:
        raise NotGeneral(f"its source must name the kernel {definition.kernel} once, to be given open sizes")
    end = _closing(code, heads[0].start(), "()")
    return end, _closing(code, end, "{}")


def _open_macros(definition: Definition) -> set[str]:
    names = {name.upper() for name, value in definition.constants.items() if any(dims_in(value))}
    for each in definition.inputs + definition.outputs:
        suffixes = [f"DIM{axis}" for axis, size in enumerate(each.shape) if is_open(size)]
        if suffixes:
            is_dense = each.layouts == ("dense",)
            strides = [axis for axis in range(len(each.shape)) if not is_dense or is_open(*each.shape[axis + 1 :])]
            suffixes += ["SIZE", "TEXEL", *(f"STRIDE{axis}" for axis in strides), *["AT", "OFFSET"] * bool(strides)]
        names |= {f"{each.name.upper()}_{suffix}" for suffix in suffixes}
    return names


def check_open_macros(definition: Definition) -> None:
    """Raises `NotGeneral` if the source uses an open size where C needs a constant, or outside the kernel."""
    if not (names := _open_macros(definition)):
        return
    code = _blanked(COMMENT, definition.source)
    defines = _DEFINE.findall(code)
    for _ in defines:
        names |= {name for name, text in defines if names.intersection(re.findall(r"\w+", text))}
    (start, end), code = _kernel_span(definition), _blanked(_DEFINE, code)
    fixed = " ".join([code[:start], code[end:], *_NEEDS_CONSTANT.findall(code[start:end])])
    if used := names.intersection(re.findall(r"\w+", fixed)):
        raise NotGeneral(f"its source uses {min(used)} outside the kernel, or where only a constant can stand")


def in_parameters(text: str, definition: Definition) -> str:
    """Turns the formulas in some generated text into C, in terms of the kernel's parameters."""
    for number, each in enumerate(symbols_of(definition)):
        text = re.sub(rf"\b{re.escape(each.text)}", f"texelc_size{number}", text)
    return text.replace(")//(", ")/(")


def with_size_parameters(definition: Definition) -> str:
    """Returns the user's source, in which the kernel also takes each symbol."""
    if not (count := len(symbols_of(definition))):
        return definition.source
    end, _ = _kernel_span(definition)
    parameters = "".join(f", const int texelc_size{number}" for number in range(count))
    return definition.source[:end] + parameters + definition.source[end:]
