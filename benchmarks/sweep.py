"""Runs one member of each family in zoo/families.py, checks it, and ranks kernels by their time above the roofline.

    python benchmarks/sweep.py --json sweep.json
    python benchmarks/sweep.py timm/convnext --exporters traced --sizes small

The peers are those of cells.py. Of a family that is set aside, only the verdict and the ratio are shown. A case that
its exporter cannot export, or whose file onnxruntime cannot open, is skipped. The exit status is 1 if any other fails.
"""

import argparse
import contextlib
import copy
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import cells
import checks
import contenders
import models
import numpy as np
import pyopencl as cl
import race
import workers
from zoo.families import FAMILIES, Family

import texelc
from texelc.runtime.common.files import replacing
from texelc.runtime.execute import measuring
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import devices
from texelc.tools.commands.bench import by_kernel

EXPORTERS = "dynamo", "traced"
SIZES = "small", "large"
PROFILED_RUNS = 3


@dataclass(frozen=True)
class Case:
    name: str
    exporter: str
    size: str

    def __str__(self) -> str:
        return f"{self.name} {self.exporter} {self.size}"

    @property
    def family(self) -> Family:
        return FAMILIES[self.name]

    @lru_cache(maxsize=1)  # noqa: B019
    def module(self) -> tuple[Any, dict[str, np.ndarray]]:
        """A large case is a batch of 32 pictures, or 4 sequences of 500."""
        import torch

        torch.set_num_threads(1)
        family, module = self.family, self.family.build()
        large = (32, 1) if family.kind in ("timm", "picture") else (4, 500)
        inputs = family.inputs(module, *(large if self.size == "large" else (1, 64)))
        return family.positional(module, list(inputs)), {name: x.numpy() for name, x in inputs.items()}

    def exported(self) -> tuple[Path, dict[str, np.ndarray]]:
        """Returns the ONNX file and its inputs. Both are kept, so that a later sweep on a CPU builds no module."""
        file = models.folder() / "sweep" / f"{re.sub('[/ ]', '-', str(self))}.onnx"
        if not file.with_suffix(".npz").exists():
            import torch

            module, feeds = self.module()
            file.parent.mkdir(parents=True, exist_ok=True)
            options = {"dynamo": self.exporter == "dynamo", "external_data": False, "verbose": False}
            with torch.no_grad():
                inputs = tuple(map(torch.from_numpy, feeds.values()))
                # A module may keep tensors from its first run, which would not follow it to a GPU.
                torch.onnx.export(copy.deepcopy(module), inputs, file, input_names=list(feeds), **options)
            with replacing(file.with_suffix(".npz")) as saved:
                np.savez(saved, **feeds)
        return file, dict(np.load(file.with_suffix(".npz")))


@dataclass(frozen=True)
class Settings:
    device: str
    precision: str
    seconds: float
    compiles_peer: bool
    measured: Target | None
    """Its rates give the roofline. Without it, nothing is profiled."""


@dataclass(frozen=True)
class Excess:
    """This is the time that the launches of one kind and size take above their roofline."""

    kernel: str
    nodes: tuple[str, ...]
    share: float
    """It is a share of the time of all the model's kernels."""
    launches: int
    microseconds: float
    flops: int
    traffic: int
    """These three are of one launch."""


@dataclass
class Row:
    skipped: str | None = None
    failure: str | None = None
    milliseconds: float | None = None
    error: float | None = None
    ratios: dict[str, float] = field(default_factory=dict)
    """Each peer has our time over its own."""
    excesses: list[Excess] = field(default_factory=list)


def excesses(model: texelc.Model, feeds: dict[str, np.ndarray], target: Target) -> list[Excess]:
    launches, alike = by_kernel(model.profile(feeds, PROFILED_RUNS)), defaultdict(list)
    for each in launches:
        alike[each.kernel, each.flops, each.traffic].append(each)
    total, found = sum(each.seconds for each in launches), []
    for (kernel, flops, traffic), own in alike.items():
        seconds = statistics.fmean(each.seconds for each in own)
        share = len(own) * max(0, seconds - target.roofline(flops, traffic)) / total
        found.append(Excess(kernel, own[0].nodes, share, len(own), 1e6 * seconds, flops, traffic))
    return sorted(found, key=lambda each: -each.share)


def prepare(settings: Settings, case: Case) -> Callable[[], Row]:
    choice, precision = devices.select(settings.device), settings.precision
    is_profiled = settings.measured is not None and not case.family.is_set_aside
    on_cpu = race.is_cpu(choice.device)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        os.dup2(nowhere.fileno(), 1)  # A failed export prints its whole graph, from C++. A worker prints no results.
        try:
            file, feeds = case.exported()
            checks.session(file, 1)
        except Exception as failure:
            return partial(Row, skipped=f"{type(failure).__name__}: {' '.join(str(failure).split()):.200}")
        # A fault of PyTorch's on a GPU spoils its process, so it must not pass for a case that is skipped.
        expected, entries = cells.peers_on_cpu(file, feeds) if on_cpu else cells.peers_on_gpu(*case.module(), precision)
        entries = {name: each for name, each in entries.items() if name != "torch-compile" or settings.compiles_peer}
        work = contenders.Workload(case.name, file, feeds, cl.CommandQueue(choice.context))
        entry = contenders.Entry("texelc", precision, "transfers" if on_cpu else "resident", "auto")
        entrants = race.Field(entries | {"texelc": partial(contenders.prepare, work, entry)})
        if is_profiled and (ours := entrants.contenders.get("texelc")):
            ours.model.profile(feeds)  # It builds the kernels that a chain hides.

    def timed() -> Row:
        error = partial(checks.relative_error, expected=expected)
        results = entrants.race(error, lambda _: checks.TOLERANCES[precision], settings.seconds)
        ours = results.pop("texelc")
        if ours.failure:
            return Row(failure="it failed" if case.family.is_set_aside else ours.failure)
        ratios = {name: ours.milliseconds / each.milliseconds for name, each in results.items() if each.milliseconds}
        with entrants.contenders["texelc"].model as model:
            found = excesses(model, feeds, settings.measured) if is_profiled else []
        return Row(None, None, ours.milliseconds, ours.error, ratios, found)

    return timed


def describe(row: Row) -> str:
    if row.skipped or row.failure:
        return f"skipped: {row.skipped}" if row.skipped else f"FAILED: {row.failure}"
    ratios = ", ".join(f"{ratio:.2f}x {name}" for name, ratio in row.ratios.items())
    return f"{row.milliseconds:.3f} ms, {ratios}; off by {row.error:.0e}"


def print_means(rows: dict[Case, Row]) -> None:
    for label, is_set_aside in ("open", False), ("set aside", True):
        own = {case: row for case, row in rows.items() if case.family.is_set_aside == is_set_aside}
        failed, skipped = (sum(bool(getattr(row, name)) for row in own.values()) for name in ("failure", "skipped"))
        print(f"{label}: {len(own)} cases of {len({case.name for case in own})} families; ", end="")
        print(f"{failed} failed and {skipped} were skipped")
        for peer in dict.fromkeys(name for row in own.values() for name in row.ratios):
            ratios = [row.ratios[peer] for row in own.values() if peer in row.ratios]
            print(
                f"  over {peer}: a geometric mean of {statistics.geometric_mean(ratios):.2f}, at most {max(ratios):.2f}"
            )


def print_ranking(rows: dict[Case, Row], count: int) -> None:
    found = [(each, case) for case, row in rows.items() for each in row.excesses]
    kinds, profiled = Counter[str](), len({case for _, case in found})
    for each, _ in found:
        kinds[each.kernel] += each.share / profiled
    print("Above the roofline, as a mean share of a model's time:")
    print(", ".join(f"{kind} {share:.1%}" for kind, share in kinds.most_common(count)))
    for each, case in sorted(found, key=lambda pair: -pair[0].share)[:count]:
        cost = f"{each.launches} × {each.microseconds:.0f} µs"
        print(f"{each.share:4.0%} of {case}: {each.kernel}, {cost} ({', '.join(each.nodes[:3])})")


def parse_arguments() -> argparse.Namespace:
    parser = race.argument_parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="FAMILY", help="default: all")
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--precision", choices=list(checks.TOLERANCES), help="default: fp16 on a GPU, fp32 on a CPU")
    parser.add_argument("--top", type=int, default=30, help="how many kernels to list (default: 30)")
    parser.add_argument("--plain", action="store_true", help="leave out torch.compile, which takes most of the time")
    workers.add_flags(parser)
    arguments = race.parse_arguments(parser)
    if unknown := [name for name in arguments.names if name not in FAMILIES]:
        parser.error(f"{unknown[0]} is no family")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    print(race.describe(arguments.device), flush=True)
    names, sizes = arguments.names or FAMILIES, arguments.sizes
    cases = [Case(name, exporter, size) for name in names for exporter in arguments.exporters for size in sizes]
    precision = arguments.precision or ("fp32" if race.is_cpu(arguments.device) else "fp16")
    measured = measuring.measure(cl.CommandQueue(devices.select(arguments.device).context)).target
    given = arguments.device.name, precision, arguments.seconds, not arguments.plain
    work, rows = partial(prepare, Settings(*given, measured if arguments.top else None)), {}
    for case, row in workers.results(cases, work, arguments.workers, arguments.patience):
        rows[case] = row or Row(failure="its process failed")
        print(f"{case}{' (set aside)' * case.family.is_set_aside}: {describe(rows[case])}", flush=True)
        race.save(arguments.json, arguments.device, cases=[asdict(case) | asdict(row) for case, row in rows.items()])
    print_means(rows)
    print_ranking(rows, arguments.top)
    return int(any(row.failure for row in rows.values()))


if __name__ == "__main__":
    race.exit_with(main)
