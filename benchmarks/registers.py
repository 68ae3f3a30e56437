"""Builds a model's kernels with the compilers of Mali, Adreno, Intel and AMD GPUs, and reports what they make of them.

    python benchmarks/registers.py mobilenetv2 minilm llama-prompt
    python benchmarks/registers.py model.onnx --gpus mali-g610 intel-arc-b580 --precisions fp16 --kernels
    python benchmarks/registers.py model.texelc --gpus adreno-650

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
from zoo.llama import Llama

import texelc
from texelc.compiler.driver import Compiler
from texelc.compiler.settings.targets import resolve
from texelc.runtime.format import feeds, steps
from texelc.runtime.format.files import artifact
from texelc.runtime.format.plan import Kernel, Plan
from texelc.runtime.format.request import Request
from texelc.runtime.sizes.dim import upper
from texelc.tools.common.terminal import print_table

_PROMPT_SHAPES = {"input_ids": (1, 512), "attention_mask": (1, 512)}
_PRODUCTS = "conv", "matmul", "layers", "attention"


@dataclass(frozen=True)
class Row:
    """This describes one distinct kernel."""

    name: str
    node: str
    flops: int
    """All its launches do so many."""
    figures: compilers.Figures
    work: loops.Work


def _prompt(target: str, precision: str) -> Plan:
    """Returns the plan for a prompt, in two layers of Llama-3.2-1B's shape with a small vocabulary."""
    if not (file := models.folder() / "llama-prompt" / "model.onnx").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        Llama(layers=2, vocabulary=4096).save(file)
    compiler = Compiler(file, resolve(target), precision=precision)
    shapes = {port.name: (1, Llama.kv_heads, 0, Llama.depth) for port in compiler.signature.inputs}
    return compiler.specialise(Request(feeds.complete_shapes(compiler.signature, shapes | _PROMPT_SHAPES))).plan


def plan_of(model: str, target: str, precision: str) -> Plan:
    """`model` is an artifact, an ONNX file with fixed shapes, a name from models.py, or "llama-prompt"."""
    if model.endswith(".texelc"):
        return artifact.read(model).programs[0].plan
    if model == "llama-prompt":
        return _prompt(target, precision)
    is_named = model in models.NAMES
    compiler = Compiler(models.path(model) if is_named else model, resolve(target), precision=precision)
    shapes = {name: array.shape for name, array in models.feeds(model).items()} if is_named else {}
    return compiler.specialise(Request(feeds.complete_shapes(compiler.signature, shapes))).plan


def rows_of(plan: Plan, gpu: str) -> Iterator[Row]:
    """Yields the first choice of each launch, and the self-tests."""
    flops: Counter[Kernel] = Counter()
    nodes = {}
    for kernel, launch in (
        (leaf.kernels[each.kernel], each) for leaf in steps.leaves_of(plan) for each in steps.launches(leaf)
    ):
        flops[kernel] += upper(launch.flops)
        nodes.setdefault(kernel, "".join(launch.nodes[:1]))
    nodes |= {kernel.self_test: "" for kernel in flops if kernel.self_test}
    for kernel, figures in zip(nodes, compilers.figures(gpu, list(nodes)), strict=True):
        yield Row(kernel.name, nodes[kernel], flops[kernel], figures, loops.main_loop(kernel.source))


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
    if narrow := sum(row.figures.lanes == 8 and not row.figures.on_unit for row in rows):
        text += f"; {narrow} fall to SIMD8"
    products = [row for row in rows if row.name in _PRODUCTS]
    if on_unit := sum(row.flops for row in products if row.figures.on_unit):
        text += f"; {on_unit / sum(row.flops for row in products):.1%} of the multiply-adds are on matrix units"
    elif products := [row for row in products if row.work.multiply_adds]:
        weights = [row.flops for row in products]
        ratio = statistics.harmonic_mean([row.work.ratio for row in products], weights)
        halved = statistics.fmean([row.work.in_half / row.work.multiply_adds for row in products], weights)
        text += f"; {ratio:.1f} multiply-adds a load, {halved:.0%} of them in half"
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a name from models.py, an ONNX file or an artifact")
    parser.add_argument("--gpus", nargs="+", choices=list(compilers.COMPILERS), default=list(compilers.COMPILERS))
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "fp16"], default=["fp32", "fp16"])
    parser.add_argument("--target", help="compile for this target or profile, and not for each GPU's own")
    parser.add_argument("--kernels", action="store_true", help="print a line for each kernel")
    arguments = parser.parse_args()
    is_clean = True
    for model, gpu in itertools.product(arguments.models, arguments.gpus):
        for precision in arguments.precisions[: 1 if model.endswith(".texelc") else None]:
            plan = plan_of(model, arguments.target or gpu, precision)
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
