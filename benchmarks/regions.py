"""Times models with their regions' runs of layers in one kernel each, against the same models with them apart.

python benchmarks/regions.py mobilenetv2 efficientnet-b0
python benchmarks/regions.py mobilenetv2 --batch 32
python benchmarks/regions.py mobilenetv2 --optimize size      # against the default plan
"""

from functools import partial

import checks
import models
import pyopencl as cl
import pyopencl.array as cla
import race

from texelc.compiler.driver import Compiler
from texelc.plans.catalogue import Catalogue
from texelc.runtime.model import Model
from texelc.runtime.opencl import description, devices


def contender(
    name: str, feeds: dict, queue: cl.CommandQueue, without: tuple[str, ...], **options: str
) -> race.Contender:
    """The data stays on a GPU, and passes through `Model.run` on a CPU."""
    compiler = Compiler(models.path(name), description.describe(queue.device), **options)  # type: ignore[arg-type]
    compiler.without = without
    model = Model(Catalogue(compiler.signature, compiler), queue)
    results = model.run(feeds)
    sides = ({key: cla.to_device(queue, array) for key, array in side.items()} for side in (feeds, results))
    binding = model.bind(*sides)
    run = partial(model.run, feeds) if race.is_cpu(queue.device) else lambda: binding.run().wait()
    return race.Contender(run, lambda: list(model.run(feeds).values()), model.stats())


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("models", nargs="+", choices=models.NAMES, metavar="MODEL")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision", default="fp32", choices=list(checks.TOLERANCES))
    parser.add_argument("--optimize", default="performance", choices=["performance", "size"])
    arguments = race.parse_arguments(parser)
    print(race.describe(arguments.device), flush=True)
    failures = 0
    for name in arguments.models:
        feeds = models.feeds(name, arguments.batch)
        make = partial(contender, name, feeds, devices.select(arguments.device), precision=arguments.precision)
        rival = partial(make, ()) if arguments.optimize == "size" else partial(make, ("layers",))
        error = partial(checks.relative_error, expected=checks.reference(models.path(name), feeds))
        entries = {"ours": partial(make, (), optimize=arguments.optimize), "rival": rival}
        ours, theirs = race.race(
            entries, error, lambda _: checks.TOLERANCES[arguments.precision], arguments.seconds
        ).values()
        if (ratio := ours.over(theirs)) is None:
            print(f"{name}: FAILED ({ours.failure or theirs.failure})")
            failures += 1
            continue
        sizes = (
            f"{key} {ours.details[key]:,} against {theirs.details[key]:,}" for key in ("launches", "activation_bytes")
        )
        print(f"{name}: {ratio:.2f}x of {theirs.milliseconds:.3f} ms; {'; '.join(sizes)}", flush=True)
    return int(bool(failures))


if __name__ == "__main__":
    race.exit_with(main)
