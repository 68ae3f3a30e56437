"""Fits the cost models of products, attention, Winograd and runs of layers to a device, and writes its profile.

    python benchmarks/fit_costs.py board.json --models resnet50 mobilenetv2 minilm --precisions fp32 fp16

For each distinct kernel of the models, it times several configs against the default one. Then it looks for the
coefficients that best predict those ratios. A quarter of the kernels, chosen by a hash, play no part in that. A fit
enters the profile only if its choices on those are no slower than the present ones.
"""

import argparse
import itertools
import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import checks
import models
import numpy as np

from texelc.compiler.driver import Compiler
from texelc.compiler.kernels.contraction.winograd import Winograd
from texelc.compiler.kernels.selection import as_fields, default_choice, default_config, schedules_for
from texelc.compiler.tuning.benches import LocalBench
from texelc.compiler.tuning.tasks import Fields, Task
from texelc.dialects.context import mlir_context
from texelc.runtime.common.sandbox import CallFailed, Sandbox
from texelc.runtime.format.costs import AttentionCosts, LayerCosts, ProductCosts, WinogradCosts
from texelc.runtime.format.files import profiles
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import description, devices

Costs = Any
PRIOR = 0.002
"""This weight keeps a coefficient where it is, unless the times speak against that."""
STEPS = 2, 1.4, 1.15, 1.05
"""The search multiplies and divides each coefficient by these, in turn."""


@dataclass
class Sample:
    """Some configs of one schedule for one kernel. None stands for the direct convolution that Winograd replaces."""

    task: Task
    module: Any
    """It owns the schedule's IR."""
    schedule: Any
    configs: list[Any]
    fields: list[Fields]
    times: Sequence[float] = ()

    @property
    def is_held_out(self) -> bool:
        return zlib.crc32(repr(self.task.problem).encode()) % 4 == 0

    def estimates(self, target: Target) -> list[float]:
        schedule = type(self.schedule)(self.schedule.dispatch, target)
        return [schedule.estimate(each) if each else schedule.direct_estimate() for each in self.configs]


def with_costs(target: Target, costs: Costs) -> Target:
    if isinstance(costs, WinogradCosts | LayerCosts):
        return replace(target, **{"winograd_costs" if isinstance(costs, WinogradCosts) else "layer_costs": costs})
    name = {ProductCosts: "product_costs", AttentionCosts: "attention_costs"}[type(costs)]
    return replace(target, **{name: (*(each for each in getattr(target, name) if each.unit != costs.unit), costs)})


def samples_of(task: Task, count: int) -> Iterator[Sample]:
    """Takes the configs ever more thinly from the better half of the ranking, since only good ones matter."""
    module, dispatch = task.parse()
    direct = default_choice(dispatch, task.target, may_grow_weights=False)
    for schedule in schedules_for(dispatch, task.target):
        if hasattr(schedule, "estimate") and (isinstance(schedule, Winograd) or schedule.name == direct[0].name):
            ranked = list(schedule.ranked())
            places = np.geomspace(1, max(min(count, len(ranked)), len(ranked) / 2), count).astype(int) - 1
            configs = [*dict.fromkeys([default_config(schedule), *(ranked[place] for place in places)])]
            sample = Sample(task, module, schedule, configs, [as_fields(schedule, each) for each in configs])
            if isinstance(schedule, Winograd):
                sample.configs.append(None)
                sample.fields.append(as_fields(*direct))
            yield sample


def measure(bench: LocalBench, sample: Sample) -> None:
    """Sets each config's time over the first's. If one fails to build or run, the sample keeps no times."""
    with closing(Sandbox()) as sandbox:
        try:
            first, *others = (bench.prepare(sandbox, sample.task, fields) for fields in sample.fields)
            sample.times = [1.0, *(bench.race(sandbox, each, first) for each in others)]
        except CallFailed as failure:
            print(f"{sample.task.problem} failed: {failure}", flush=True)


def squared_error(samples: Sequence[Sample], target: Target) -> float:
    """Only the ratios among one kernel's configs count."""
    return statistics.fmean(np.log(np.divide(each.estimates(target), each.times)).var() for each in samples)


def regret(samples: Sequence[Sample], target: Target) -> float:
    """Returns the time of the config that the model would choose over that of the best, as a geometric mean."""
    return statistics.geometric_mean(
        each.times[np.argmin(each.estimates(target))] / min(each.times) for each in samples
    )


def fit(start: Costs, error: Callable[[Costs], float]) -> Costs:
    """Changes one coefficient at a time for as long as that helps. One that is 0 does not apply, and stays so."""
    given = {name: value for name, value in asdict(start).items() if not isinstance(value, str) and value}

    def loss(costs: Costs) -> float:
        return error(costs) + PRIOR * statistics.fmean(math.log(getattr(costs, n) / v) ** 2 for n, v in given.items())

    best, least = start, loss(start)
    for step in STEPS:
        before = math.inf
        while least < before * 0.999:
            before = least
            for name, factor in itertools.product(given, (step, 1 / step)):
                costs = replace(best, **{name: float(f"{getattr(best, name) * factor:.3g}")})
                if (value := loss(costs)) < least:
                    best, least = costs, value
    return best


def fitted(target: Target, start: Costs, samples: Sequence[Sample]) -> Target:
    """Fits one record of costs and reports on it. Returns the target with it, if the held-out kernels bear it out."""
    training, held_out = ([each for each in samples if each.is_held_out == side] for side in (False, True))
    if not training or not held_out:
        print(f"{type(start).__name__}: {len(samples)} kernels are too few to fit and to validate")
        return target
    costs = fit(start, lambda each: squared_error(training, with_costs(target, each)))
    better = with_costs(target, costs)
    print(costs)
    for label, part in ("fitted", training), ("held out", held_out):
        errors = " to ".join(f"{math.sqrt(squared_error(part, each)):.3f}" for each in (target, better))
        regrets = " to ".join(f"{regret(part, each):.3f}" for each in (target, better))
        print(
            f"  {len(part)} kernels {label}: the error goes from {errors}, and the choice over the best from {regrets}"
        )
    return better if regret(held_out, better) <= regret(held_out, target) else target


def tasks_of(arguments: argparse.Namespace, target: Target) -> list[Task]:
    tasks = {}
    for name, precision in itertools.product(arguments.models, arguments.precisions):
        compiler = Compiler(name if Path(name).exists() else models.path(name), target, precision=precision)
        shapes = {each.name: each.shape for each in compiler.signature.inputs}
        if name in models.NAMES:
            shapes = {key: array.shape for key, array in models.feeds(name, arguments.batch).items()}
        tasks |= {task.problem: task for task in compiler.tasks([shapes], {})}
    return list(tasks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("profile", help="the file to write")
    parser.add_argument("--device")
    parser.add_argument("--models", nargs="+", default=["resnet50", "mobilenetv2", "minilm"], help="names or files")
    parser.add_argument("--batch", type=int, default=1, help="of the models that are given by name")
    parser.add_argument("--precisions", nargs="+", default=["fp32"], choices=list(checks.TOLERANCES))
    parser.add_argument("--schedules", nargs="+", help="default: all that have a cost model")
    parser.add_argument("--configs", type=int, default=8, help="how many to time for each kernel")
    arguments = parser.parse_args()
    target = description.describe(devices.select(arguments.device).device)
    tasks, bench = tasks_of(arguments, target), LocalBench(target)
    with mlir_context():
        samples = [sample for task in tasks for sample in samples_of(task, arguments.configs)]
    samples = [each for each in samples if each.schedule.name in (arguments.schedules or [each.schedule.name])]
    with ThreadPoolExecutor(checks.HOST_THREADS) as pool:
        list(pool.map(lambda sample: measure(bench, sample), samples))
    with mlir_context():
        by_costs = defaultdict(list)
        for sample in (each for each in samples if len(each.times) > 1):
            by_costs[sample.schedule.costs].append(sample)
        for costs, alike in by_costs.items():
            target = fitted(target, costs, alike)
    profiles.write_profile(arguments.profile, target)


if __name__ == "__main__":
    main()
