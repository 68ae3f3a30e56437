"""Chooses and prints the kernels that the harness tries for each problem of a model. It needs the compiler."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np

from texelc.compiler.driver import Compiler
from texelc.compiler.kernels import fallbacks
from texelc.compiler.kernels.selection import as_fields, default_choice
from texelc.compiler.tuning.records import Records
from texelc.compiler.tuning.search import Search
from texelc.compiler.tuning.tasks import Fields, Task, generate
from texelc.compiler.tuning.tuner import NOISE
from texelc.dialects.context import mlir_context
from texelc.dialects.typical import assuming
from texelc.runtime.common.progress import Progress
from texelc.runtime.format import feeds, ranges
from texelc.runtime.format.target import Target
from texelc.tools.export.harness.bundle import Bundle, listed
from texelc.tools.export.harness.program import Tuning
from texelc.tools.export.harness.trials import trial_words


def _trusted(task: Task) -> Iterator[Fields]:
    """Yields the default, and the config that a plan falls back on. The first that runs gives the right results."""
    _module, dispatch = task.parse()
    schedule, config = default_choice(dispatch, task.target)
    yield as_fields(schedule, config)
    is_large = task.target.kind == "mobile" and schedule.work_group(config) > fallbacks.SMALL_GROUP
    if is_large and (other := fallbacks.in_small_groups(schedule, config)):
        yield as_fields(*other)


def _proposed(task: Task, records: Records) -> Iterator[Fields]:
    """Yields what the tuner would try before it has timed anything: the known configs, and then those near the best."""
    known = records.nearest(task.problem, task.target)
    search = Search(task, [record.config for _, record in known])
    search.times.append((1, search.default))
    if (first := search.propose()) and known and known[0][0] == 0 and first == known[0][1].config:
        search.times = [(1, first)]
    yield from filter(None, [first])
    yield from iter(search.propose, None)


def tuning(
    bundle: Bundle,
    source: Any,
    target: Target,
    options: Mapping[str, Any],
    shape_sets: Sequence[Mapping[str, Any]],
    values: Mapping[str, np.ndarray],
    count: int,
    progress: Progress,
) -> Tuning:
    """Returns each problem with its trusted kernels, and then `count` others. `options` are those of `Compiler`."""
    compiler = Compiler(source, target, **options)
    records = Records.read(options["tuning"]) if "tuning" in options else Records()
    shapes = [ranges.completed(compiler.signature, feeds.with_shapes_of(values, each)) for each in shape_sets]
    tasks, items = compiler.tasks(shapes, values), []
    for task in tasks:
        with mlir_context(), assuming(task.sizes):
            trusted = list(_trusted(task))
            others = list(islice((each for each in _proposed(task, records) if each not in trusted), count))
        trials = []
        for fields in (*trusted, *others):
            candidate = generate(task, fields)
            trials.append(trial_words(bundle, json.dumps(fields), candidate.trial, candidate.weights()))
        items.append([*bundle.text(json.dumps(asdict(task.problem))), task.launches, len(trusted), *listed(trials)])
        progress("printing candidates", len(items), len(tasks))
    return Tuning(listed(items), 2 + count, NOISE)
