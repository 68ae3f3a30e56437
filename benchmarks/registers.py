"""Builds a model's kernels with the compilers of Mali, Adreno, Intel and AMD GPUs, and reports what they make of them.

    python benchmarks/registers.py mobilenetv2 minilm
    python benchmarks/registers.py model.onnx --gpus mali adreno --precisions fp16 --kernels
    python benchmarks/registers.py model.texelc --gpus adreno

Nothing runs, so no GPU is needed. The first use unpacks the compilers from Debian unstable (3 GB) into
TEXELC_COMPILERS_DIR, by default ~/.cache/texelc-compilers; it needs a Debian machine on x86-64. The exit status is 1 if
a kernel spills registers or uses private memory.
"""

import argparse
import itertools
import statistics
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import models
from offline import compilers, loops

import texelc
from texelc.compiler.driver import Compiler
from texelc.compiler.ir.targets import resolve
from texelc.runtime.format import artifact, feeds, general, steps
from texelc.runtime.format.plan import Plan, Request
from texelc.runtime.sizes.dim import upper
from texelc.tools.common.terminal import print_table

TARGETS = {"mali": "mali-g610", "adreno": "adreno-650", "intel": "intel-iris-xe", "amd": "amd-rx-7900-xtx"}


@dataclass(frozen=True)
class Row:
    """This describes one distinct kernel."""

    name: str
    node: str
    flops: int
    """All its launches do so many."""
    figures: compilers.Figures
    work: loops.Work


def plan_of(model: str, target: str, precision: str) -> Plan:
    """`model` is an artifact, an ONNX file with fixed shapes, or a name from models.py."""
    if model.endswith(".texelc"):
        return artifact.read(model).programs[0].plan
    is_named = model in models.NAMES
    compiler = Compiler(models.path(model) if is_named else model, resolve(target), precision=precision)
    shapes = {name: array.shape for name, array in models.feeds(model).items()} if is_named else {}
    return compiler.specialise(Request(feeds.complete_shapes(compiler.signature, shapes))).plan


def rows_of(plan: Plan, gpu: str) -> Iterator[Row]:
    flops: Counter[str] = Counter()
    labels = {}
    for kernel, launch in (
        (leaf.kernels[each.kernel], each) for leaf in general.leaves_of(plan) for each in steps.launches(leaf)
    ):
        flops[kernel.source] += upper(launch.flops)
        labels.setdefault(kernel.source, (kernel.name, "".join(launch.nodes[:1])))
    for source, figures in zip(labels, compilers.figures(gpu, list(labels)), strict=True):
        yield Row(*labels[source], flops[source], figures, loops.main_loop(source))


def print_kernels(rows: list[Row]) -> None:
    table = [["kernel", "node", "registers", "spilled", "private", "instructions", "SIMD", "multiply-adds/load"]]
    for row in rows:
        figures = row.figures
        counts = figures.registers, figures.spilled, figures.private_bytes, figures.instructions, figures.lanes
        ratio = f"{row.work.ratio:.1f}{' in half' if row.work.in_half else ''}" if row.work.multiply_adds else "-"
        table.append([row.name, row.node[-48:], *("-" if count is None else str(count) for count in counts), ratio])
    print_table(table, "<<>>>>><")


def summary(rows: list[Row]) -> str:
    """The ratio is that of the whole model: all its multiply-adds over all the loads that feed them."""
    text = f"{sum(not row.figures.is_clean for row in rows)} of {len(rows)} kernels spill or use private memory"
    if narrow := sum(row.figures.lanes == 8 for row in rows):
        text += f"; {narrow} fall to SIMD8"
    if products := [
        row for row in rows if row.work.multiply_adds and row.name in ("conv", "matmul", "layers", "attention")
    ]:
        weights = [row.flops for row in products]
        ratio = statistics.harmonic_mean([row.work.ratio for row in products], weights)
        halved = statistics.fmean([row.work.in_half / row.work.multiply_adds for row in products], weights)
        text += f"; {ratio:.1f} multiply-adds a load, {halved:.0%} of them in half"
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a name from models.py, an ONNX file or an artifact")
    parser.add_argument("--gpus", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "fp16"], default=["fp32", "fp16"])
    parser.add_argument("--target", help="compile for this target or profile, and not for each GPU's own")
    parser.add_argument("--kernels", action="store_true", help="print a line for each kernel")
    arguments = parser.parse_args()
    is_clean = True
    for model, gpu in itertools.product(arguments.models, arguments.gpus):
        for precision in arguments.precisions[: 1 if model.endswith(".texelc") else None]:
            plan = plan_of(model, arguments.target or TARGETS[gpu], precision)
            rows = list(rows_of(plan, gpu))
            print(f"{Path(model).stem}, {gpu}, {plan.precision}: {summary(rows)}", flush=True)
            if arguments.kernels:
                print_kernels(rows)
            is_clean &= all(row.figures.is_clean for row in rows)
    return int(not is_clean)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (texelc.Error, models.Unavailable, compilers.BuildFailed) as error:
        sys.exit(f"error: {error}")
