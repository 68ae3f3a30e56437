"""Times models on texelc beside its peers, and checks every output against onnxruntime.

Every combination of the flags' values runs, and those of one model and batch share the peers' timings:

    python benchmarks/run.py
    python benchmarks/run.py --batches 1 32 --precisions fp32 fp16 --data resident --peers torch-graph

A ratio is texelc's median time over the peer's, so lower is better. The exit status is 1 if anything failed.
"""

import argparse
import itertools
from dataclasses import asdict
from functools import partial
from typing import Any

import checks
import contenders
import models
import pyopencl as cl
import race
from contenders import Entry, Workload


def parse_arguments() -> argparse.Namespace:
    parser = race.argument_parser(__doc__)

    def values(flag: str, default: list[Any], text: str, **options: Any) -> None:
        text = f"{text} (default: {' '.join(map(str, default))})"
        parser.add_argument(flag, nargs="+", default=default, help=text, **options)

    three = ["resnet50", "mobilenetv2", "minilm"]
    values("--models", three, "any of %(choices)s", choices=models.NAMES, metavar="NAME")
    values("--batches", [1], "batch sizes", type=int, metavar="N")
    values("--precisions", ["fp32"], "of storage", choices=list(checks.TOLERANCES))
    values("--memory", ["auto"], "where activations live", choices=["auto", "buffer", "texture"])
    values("--tuning", ["none"], "files of tuning records; `none` is untuned", metavar="FILE")
    values("--data", ["transfers"], "`Model.run`, or `Model.bind`", choices=["transfers", "resident"])
    parser.add_argument("--length", type=int, default=128, help="tokens, for text models (default: 128)")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=list(contenders.PEERS),
        help="default: onnxruntime on a CPU; on a GPU, whichever of the others are installed",
    )
    arguments = race.parse_arguments(parser)
    if arguments.peers is None:
        arguments.peers = contenders.default_peers(arguments.device)
    return arguments


def within_reach(model: str) -> str:
    """The model, or MiniLM's seeded twin where MiniLM cannot be downloaded."""
    try:
        models.path(model)
    except models.Unavailable as reason:
        if model == "minilm":
            print(f"\n{reason}: using minilm-seeded, the same graph with seeded weights")
            return "minilm-seeded"
    return model


def measure(model: str, batch: int, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Races all settings on one model and batch, and prints and returns a row for each contender."""
    file, feeds = models.path(model), models.feeds(model, batch, arguments.length)
    # A context of its own keeps a device fault from spoiling the models that follow.
    context = cl.Context([arguments.device])
    queue = cl.CommandQueue(context)
    work = Workload(model, file, feeds, queue)
    tunings = [None if tuning == "none" else tuning for tuning in arguments.tuning]
    settings = itertools.product(arguments.precisions, arguments.data, arguments.memory, tunings)
    ours = [Entry("texelc", *setting) for setting in settings]
    rivals = {entry: contenders.rivals(entry, arguments.peers, model) for entry in ours}
    entries = [*ours, *itertools.chain.from_iterable(rivals.values())]
    quantized = model.endswith("-quantized") or model in models.QUANTIZED
    error = checks.cosine_distance if quantized else checks.relative_error
    results = race.race(
        {entry: partial(contenders.prepare, work, entry) for entry in entries},
        partial(error, expected=checks.reference(file, feeds)),
        lambda entry: checks.COSINE_TOLERANCE if quantized else checks.TOLERANCES[entry.precision],
        arguments.seconds,
    )
    shape = list(next(iter(feeds.values())).shape)
    print(f"\n{model}, input {'x'.join(map(str, shape))}")
    width = max(len(str(entry)) for entry in entries)
    rows = []
    for entry, result in results.items():
        pairs = [(peer.name, result.over(results[peer])) for peer in rivals.get(entry, [])]
        ratios = {name: ratio for name, ratio in pairs if ratio}
        print(f"  {entry!s:{width}}  {summary(result, ratios)}", flush=True)
        rows.append({"model": model, "shape": shape, **asdict(entry), **asdict(result), "ratios": ratios})
    return rows


def summary(result: race.Result, ratios: dict[str, float]) -> str:
    parts = [f"{result.milliseconds:9.3f} ms"] if result.milliseconds else []
    if result.failure:
        return "  ".join([*parts, f"FAILED  {result.failure}"])
    parts.append(f"error {result.error:.1e}")
    parts += [f"{ratio:.2f}x {name}" for name, ratio in ratios.items()]
    if "launches" in result.details:
        parts.append(f"({result.details['launches']} launches, ready in {result.setup_seconds:.1f} s)")
    else:
        parts.append(f"({result.details['version']} on {result.details['device']})")
    return "  ".join(parts)


def main() -> int:
    arguments = parse_arguments()
    print(race.describe(arguments.device), flush=True)
    rows = []
    for model in map(within_reach, arguments.models):
        for batch in arguments.batches:
            try:
                rows += measure(model, batch, arguments)
            except (models.Unavailable, ValueError, cl.Error) as failure:
                print(f"\n{model}, batch {batch}: FAILED  {failure}", flush=True)
                rows.append({"model": model, "failure": str(failure)})
            race.save(arguments.json, arguments.device, results=rows)
    return int(any(row["failure"] for row in rows))


if __name__ == "__main__":
    race.exit_with(main)
