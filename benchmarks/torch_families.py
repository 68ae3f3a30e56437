"""Checks `torch.compile(backend="texelc")` against eager PyTorch on families of timm and transformers, at two shapes.

    python benchmarks/torch_families.py                  # the first twenty of zoo/families.py that are not set aside
    python benchmarks/torch_families.py timm/convnext

The second shape makes Dynamo compile a graph with open sizes. Exits with 1 if any family fails.
"""

import argparse
import time
from collections.abc import Iterator

import checks
import race
import torch
from zoo import families

SHAPES = (1, 24), (3, 37)
"""Each is a batch and a length."""


def errors(family: families.Family) -> Iterator[float]:
    """Yields the largest difference at each shape, over the largest magnitude of eager PyTorch's result."""
    torch.compiler.reset()
    module = family.build()
    compiled = torch.compile(module, backend="texelc")
    for seed, (batch, length) in enumerate(SHAPES, 2):
        inputs = family.inputs(module, batch, length, seed)
        with torch.no_grad():
            ours, eager = ([family.output_of(each(**inputs)).numpy()] for each in (compiled, module))
        yield checks.relative_error(ours, eager)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="FAMILY", help="a family that is not set aside")
    parser.add_argument("--count", type=int, default=20, help="how many to take if none is named (default: 20)")
    arguments = parser.parse_args()
    known = {family.name: family for family in families.OPEN}
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"{unknown[0]} is set aside, or is no family")
    chosen, matches = [known[name] for name in arguments.names] or families.OPEN[: arguments.count], 0
    for family in chosen:
        start, graphs = time.perf_counter(), torch._dynamo.utils.counters["stats"]["unique_graphs"]
        try:
            found = list(errors(family))
            graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
            is_right = graphs > 0 and all(each <= checks.TOLERANCES["fp32"] for each in found)
            line = f"{'ok' if is_right else 'WRONG'}, off by {' and '.join(f'{each:.1e}' for each in found)}"
            line, matches = f"{line}, in {graphs} graphs", matches + is_right
        except Exception as failure:  # One family's failure costs only its own result.
            line = f"FAILED, {type(failure).__name__}: {' '.join(str(failure).split()):.400}"
        print(f"{family.name}: {line} ({time.perf_counter() - start:.0f} s)", flush=True)
    print(f"{matches} of {len(chosen)} families match")
    return int(matches < len(chosen))


if __name__ == "__main__":
    race.exit_with(main)
