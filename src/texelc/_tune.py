"""`texelc.tune`. Like `texelc.compile`, it imports the compiler on first use."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from texelc._compile import Shapes, chosen_target, importing_compiler
from texelc.runtime.common.errors import OptionError
from texelc.runtime.common.files import PathLike, as_path
from texelc.runtime.common.progress import Progress, chosen_progress
from texelc.runtime.format import feeds, pictures, ranges
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import description, devices

if TYPE_CHECKING:
    import onnx

_SOURCE_OPTIONS = "custom_ops", "outputs", "pictures", "state", "last_position"


def tune(
    source: "PathLike | bytes | onnx.ModelProto",
    tuning: PathLike,
    budget: float = 60,
    *,
    device: devices.DeviceChoice = None,
    target: PathLike | Target | None = None,
    shapes: Shapes | Sequence[Shapes] | None = None,
    inputs: Mapping[str, np.ndarray] | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Searches for the fastest config of each kernel of a model, and adds what it finds to the file `tuning`.

    Args:
        budget: Seconds to search for. Timing the whole model comes on top.
        inputs: Example inputs. They give shapes, and the values that decide a shape or a branch.
        scheduler: The address of a Dask scheduler. Its workers that have the target's device do the timing.
        options: Those of `texelc.compile`, such as `precision`. The other arguments are as there too.

    Returns:
        The number of `problems`, `trials` and `failures`, and the kernel time of one run before and after, as
        `default_us` and `tuned_us`.
    """
    with importing_compiler():
        from texelc import _switches
        from texelc.compiler.driver import Compiler
        from texelc.compiler.settings.options import Options
        from texelc.compiler.tuning.tuner import Tuner
        from texelc.runtime.build.trials import has_device

    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise OptionError(f"budget is {budget!r}: give a positive number of seconds")
    if unknown := options.keys() - {*_SOURCE_OPTIONS, *(field.name for field in fields(Options))}:
        raise OptionError(f"tune has no option {feeds.quoted(sorted(unknown))}")
    progress = chosen_progress(progress)
    path, target = as_path(tuning), chosen_target(target, device)
    if scheduler is None and not has_device(target.name, target.driver):
        raise OptionError(
            f'tuning needs the real device, and this machine has no "{target.name}": '
            "pass the profile from `texelc devices --json` and a scheduler whose workers have it"
        )
    listed: Sequence[Any] = shapes if isinstance(shapes, list | tuple) else [shapes or {}]
    options["pictures"], listed = pictures.settled(options.get("pictures") or {}, listed)
    compiler = Compiler(source, target, **options)
    arrays = feeds.as_arrays(compiler.signature, {} if inputs is None else inputs, complete=False)
    for each in listed:
        feeds.check_known(each, compiler.signature.inputs, "input")
    complete = [ranges.completed(compiler.signature, feeds.with_shapes_of(arrays, each)) for each in listed]
    tasks = {task.problem: task for task in compiler.tasks(complete, arrays)}
    if any(problem.family.startswith("layers") for problem in tasks):  # Those layers may be faster apart.
        compiler.without = ("layers",)
        tasks = {task.problem: task for task in compiler.tasks(complete, arrays)} | tasks
    with closing(Tuner(target, scheduler)) as tuner:
        tuned = tuner.tune(list(tasks.values()), path, budget, progress)
    local = description.described_by(target.name, target.driver)
    if local is not None and (target.has("ptx_chains") or compiler.without):
        for each in complete:
            _switches.choose(Compiler(source, target, tuning=path, **options), local, each, arrays, path)
    return asdict(tuned)
