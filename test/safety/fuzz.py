"""Compiles random graphs with random settings, checks each against onnxruntime, and prints a tally.

PYTHONPATH=test python -m safety.fuzz --count 5000 --seed 0
"""

import argparse
import faulthandler
import os
import random
import sys
import tempfile
from collections import Counter

from support.generator.trial import RIGHT, Trial

from texelc.runtime.common.progress import clear_progress, show_progress
from texelc.runtime.opencl import devices

HANG_SECONDS = 600


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=100, help="how many graphs (default: 100)")
    parser.add_argument("--seed", type=int, default=0, help="that of the first graph; the others follow (default: 0)")
    parser.add_argument("--device", help="an index from `texelc devices`, or part of a name")
    parser.add_argument("--elements", type=int, help="the most elements of a tensor")
    parser.add_argument("--units", action="store_true", help="keep to the graphs that draw an emulated matrix unit")
    parser.add_argument("--no-reduce", action="store_true", help="print failing graphs whole")
    parser.add_argument("--verbose", action="store_true", help="print each seed first, to find one that kills Python")
    return parser.parse_args()


def main():
    args, tally, units = _arguments(), Counter(), Counter()
    device, failed = devices.select(args.device).device, []
    faulthandler.enable()
    for done, seed in enumerate(range(args.seed, args.seed + args.count)):
        show_progress("graphs", done, args.count)
        if args.verbose:
            print(f"seed {seed}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        trial = Trial.draw(random.Random(seed), args.elements)
        if args.units and not trial.settings.unit:
            continue
        outcome = trial.run(device)
        units.update(
            {each["schedule"] for each in outcome.configs if each["schedule"].endswith(f"-{trial.settings.unit}")}
        )
        tally[outcome.verdict] += 1
        failed += [seed] * outcome.failed
        if outcome.verdict != RIGHT:
            if not args.no_reduce:
                trial = trial.reduced(device, outcome.verdict)
                outcome = trial.run(device)
            clear_progress()
            print(f"--- seed {seed}\n{trial.describe(outcome)}", flush=True)
    clear_progress()
    print("graphs on emulated matrix units:", dict(units))
    print(f"{tally.total()} graphs on {devices.label(device)}:", ", ".join(f"{n} {v}" for v, n in tally.most_common()))
    return f"failing seeds: {failed}" if failed else 0


if __name__ == "__main__":
    # Thousands of kernels that will never run again would only fill the user's cache.
    with tempfile.TemporaryDirectory() as os.environ["TEXELC_CACHE_DIR"]:
        sys.exit(main())
