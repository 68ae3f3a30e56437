"""Passes by name: ours, whole phases of ours, and MLIR's own."""

from collections.abc import Iterator
from dataclasses import replace

from texelc.compiler.pipeline import PHASES, PIPELINE, Pass, upstream
from texelc.dialects.bindings import PassManager
from texelc.runtime.common.errors import OptionError

_ANCHOR = "builtin.module("
_NAMED: dict[str, tuple[Pass, ...]] = {step.name: (replace(step, takes=None, gives=None),) for step in PIPELINE}
"""A pass that is named alone checks no border, so that a test can give it just the IR that it needs."""
_NAMED |= {"all": PIPELINE, **PHASES}


def _elements(pipeline: str) -> Iterator[str]:
    """Splits at the commas that lie outside all brackets."""
    depth = start = 0
    for position, character in enumerate(f"{pipeline},"):
        depth += (character in "({") - (character in ")}")
        if character == "," and depth == 0:
            yield pipeline[start:position].strip()
            start = position + 1
    if depth:
        raise OptionError(f'the brackets of the pipeline "{pipeline}" do not match')


def _upstream(element: str) -> Pass:
    try:
        PassManager.parse(f"{_ANCHOR}{element})")
    except ValueError as error:
        reason = str(error).strip().partition("\n")[0].rpartition("error: ")[2]
        raise OptionError(f'cannot run "{element}": {reason}. --help lists the passes of texelc') from None
    return upstream(element)


def parse_pipeline(pipeline: str) -> list[Pass]:
    """Reads MLIR's textual syntax, where `builtin.module(...)` may be left out. Our passes run on the module."""
    pipeline = pipeline.strip()
    if pipeline.startswith(_ANCHOR) and pipeline.endswith(")"):
        pipeline = pipeline[len(_ANCHOR) : -1]
    return [step for name in _elements(pipeline) if name for step in _NAMED.get(name) or [_upstream(name)]]


def listing() -> str:
    """The phases and passes as flags, for `--help`."""
    lines = ["phases and passes, run in the order given:", f"  {'--all':<28}Every phase."]
    for phase, passes in PHASES.items():
        lines += [f"  --{phase}", *(f"    --{step.name:<24}{step.summary}" for step in passes)]
    return "\n".join([*lines, f"  {'--NAME[=OPTIONS]':<28}Any other pass of upstream MLIR."])
