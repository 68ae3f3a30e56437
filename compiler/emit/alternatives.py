"""Lists the ways to launch one `gpu.func`, best first: its own builds, and those of the kernels that can stand in."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from texelc.compiler.emit.opencl import ANY_WORK_GROUP, Printed
from texelc.compiler.emit.printing import dots
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.launches import ALTERNATIVES, ANY_GROUP, MAX_REGISTERS, SELF_TEST
from texelc.compiler.ir.module import body_of
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.runtime.format import plan

_NEED_OPENCL_3 = "dot_khr", "khr_shuffle"
"""OpenCL C 1.2 does not declare the functions of these features."""


class Choice(NamedTuple):
    kernel: plan.Kernel
    local_memory: int
    grid: tuple[int, int] | None
    """These are its work-groups and their size, or None for those of the launch."""
    is_in_any_group: bool = False
    """The driver chooses the size of its work-groups."""


def builds_of(function: ir.OpView, printed: Printed) -> list[plan.Kernel]:
    """Returns a kernel for each way to build a source: one, or one for each form of the dot product."""
    limit = f"-cl-nv-maxrregcount={get(function, MAX_REGISTERS)}" if MAX_REGISTERS in function.attributes else ""
    kernels = []
    for macro, features in dots.builds(printed.features):
        language = plan.STANDARD_OPTIONS if features.isdisjoint(_NEED_OPENCL_3) else "-cl-std=CL3.0"
        options = " ".join(filter(None, (language, macro, limit, printed.options)))
        kernels.append(plan.Kernel(get(function, "sym_name"), printed.source, options, tuple(sorted(features))))
    return kernels


def choices_of(name: str, functions: Mapping[str, ir.OpView], printed: Mapping[str, Printed]) -> list[Choice]:
    """A faster dot product counts for more than a larger work-group, so the form of that changes last."""

    def own(name: str, grid: tuple[int, int] | None) -> Iterator[tuple[int, Choice]]:
        if (test := get(functions[name], SELF_TEST, None)) is not None and test not in printed:
            raise PassError(functions[name], f"{SELF_TEST} must name a kernel")
        for rank, kernel in enumerate(builds_of(functions[name], printed[name])):
            kernel = replace(kernel, self_test=test and builds_of(functions[test], printed[test])[0])
            yield rank, Choice(kernel, printed[name].local_memory, grid)
            if ANY_GROUP in functions[name].attributes:
                yield rank, Choice(replace(kernel, options=f"{kernel.options} -D{ANY_WORK_GROUP}"), 0, grid, True)

    ranked = list(own(name, None))
    for each in get(functions[name], ALTERNATIVES, ()):
        if each["kernel"] not in printed or _parameters(functions[each["kernel"]]) != _parameters(functions[name]):
            raise PassError(functions[name], f"{ALTERNATIVES} must name kernels that take the same arguments")
        ranked += own(each["kernel"], (each["groups"], each["items"]))
    return [choice for _, choice in sorted(ranked, key=lambda pair: pair[0])]


def _parameters(function: ir.OpView) -> list[ir.Type]:
    return [each.type for each in body_of(function).arguments]
