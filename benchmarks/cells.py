"""Times models from torch.onnx.export against torch.compile on an NVIDIA GPU, or against onnxruntime on a CPU.

    python benchmarks/cells.py --precisions fp16 fp32 --tuning none benchmarks/tuning/h100.tuning --json results.json
    python benchmarks/cells.py --cells bert-base:1 vit-b16:32

A cell is a model and a batch size; in fp32 only those of batch 1 or 2 run. Several processes prepare the cells, which
are timed one at a time. The peer is the faster of torch.compile with frozen weights and the plain model, each
inside a CUDA graph. Outputs are checked against the plain model in fp32. The exit status is 1 if anything failed.
"""

import argparse
import copy
import fcntl
import gc
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import checks
import contenders
import models
import numpy as np
import pyopencl as cl
import race
import workers

from texelc.runtime.opencl import devices

_AT_BATCH_1 = "densenet121 swin-t efficientnet-b0 deeplabv3 vit-b16 bert-base convnext-t mobilenetv2 resnet50"
_AT_BATCH_32 = "swin-t efficientnet-b0 vit-b16 convnext-t mobilenetv2 resnet50 minilm"
FITTED = (
    *(f"{name}:1" for name in (*_AT_BATCH_1.split(), "whisper-base", "unet", "minilm")),
    *(f"{name}:32" for name in _AT_BATCH_32.split()),
    "bert-base:16",
)
HELD_OUT = ("regnet-y-1.6gf:1", "segformer-b0:1", "wav2vec2:1", "gpt2:1", "r3d-18:1")
"""No default or tuning record may be fitted on these."""
HEAVY = ("esrgan:1", "vae-decoder:1", "sam-b:1", "vgg16:32", "llama-prompt:1", "diffusion-unet:2", "mobilevitv2:1")
SLOW_TO_PREPARE = ("diffusion", "densenet121", "swin-t", "regnet", "efficientnet", "deeplabv3", "segformer")

Results = dict[str, race.Result]


@dataclass(frozen=True)
class Cell:
    model: str
    batch: int
    precision: str

    def __str__(self) -> str:
        return f"{self.model}:{self.batch}"


@dataclass(frozen=True)
class Settings:
    device: str
    tunings: tuple[str, ...]
    seconds: float


def exported(model: str, batch: int) -> Path:
    """Returns the ONNX file of a cell. Of several processes that want it, one exports it."""
    from zoo import torch_models

    file = models.folder() / "cells" / f"{model}-{batch}.onnx"
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not file.exists():
            torch_models.export(*torch_models.seeded(model, batch), str(draft := file.with_suffix(".draft.onnx")))
            draft.replace(file)
    return file


def peers_on_gpu(
    module: Any, feeds: dict[str, np.ndarray], precision: str
) -> tuple[list[np.ndarray], dict[str, Callable[[], race.Contender]]]:
    """Returns the output of the plain model in fp32, and PyTorch's contenders."""
    import torch
    import torch_peer

    # Resetting the compiler between cells would free the frozen weights that earlier CUDA graphs point to.
    torch._dynamo.config.recompile_limit = 1000
    gc.collect()
    torch.cuda.empty_cache()
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        expected = copy.deepcopy(module).cuda()(*(torch.from_numpy(x).cuda() for x in feeds.values())).cpu().numpy()
    model = torch_peer.Model(module, list(feeds), "cuda", precision)
    peer = partial(model.contender, feeds, graph=True, transfers=False)
    return [expected], {"torch-graph": peer, "torch-compile": partial(peer, compiled=True)}


def peers_on_cpu(
    file: Path, feeds: dict[str, np.ndarray]
) -> tuple[list[np.ndarray], dict[str, Callable[[], race.Contender]]]:
    """Returns onnxruntime's output, and it as a contender."""
    run = partial(checks.session(file, checks.HOST_THREADS).run, None, feeds)
    return run(), {"onnxruntime": partial(race.Contender, run, run)}


def prepare(settings: Settings, cell: Cell) -> Callable[[], Results]:
    """Compiles all contenders of a cell, and returns the function that races them."""
    import torch
    from zoo import torch_models

    torch.set_num_threads(1)
    module, inputs = torch_models.seeded(cell.model, cell.batch)
    feeds, file = {f"input{number}": x.numpy() for number, x in enumerate(inputs)}, exported(cell.model, cell.batch)
    on_cpu = race.is_cpu(devices.select(settings.device).device)
    expected, entries = peers_on_cpu(file, feeds) if on_cpu else peers_on_gpu(module, feeds, cell.precision)

    def ours(tuning: str) -> race.Contender:
        work = contenders.Workload(cell.model, file, feeds, cl.CommandQueue(devices.select(settings.device).context))
        data, records = "transfers" if on_cpu else "resident", None if tuning == "none" else tuning
        return contenders.prepare(work, contenders.Entry("texelc", cell.precision, data, "auto", records))

    entries |= {"untuned" if tuning == "none" else "tuned": partial(ours, tuning) for tuning in settings.tunings}
    field = race.Field(entries)
    error = partial(checks.relative_error, expected=expected)
    return partial(field.race, error, lambda _: checks.TOLERANCES[cell.precision], settings.seconds)


def row_of(cell: Cell, results: Results | None) -> dict[str, Any]:
    """A peer counts even if its output is outside the tolerance, since that can only make our ratio worse.

    The last peer must have run. The plain model may be one that no CUDA graph can hold.
    """
    results = results or {"untuned": race.Result(failure="its process failed")}
    times = [each.milliseconds for name, each in results.items() if not name.endswith("tuned")]
    peer = race.Result(min(filter(None, times)) if times and times[-1] else None)
    ratios = {name: results[name].over(peer) for name in ("untuned", "tuned") if name in results}
    details = {name: asdict(result) for name, result in results.items()}
    return {**asdict(cell), "held_out": str(cell) in HELD_OUT, "ratios": ratios, "results": details}


def describe(row: dict[str, Any]) -> str:
    parts = [f"{row['model']:>16} {row['batch']:2} {row['precision']}"]
    for name, result in row["results"].items():
        parts.append(f"{name} {result['milliseconds'] or 0:.3f} ms")
        parts += [f"= {ratio:.2f}x"] if (ratio := row["ratios"].get(name)) else []
        parts += [f"FAILED ({result['failure']})"] if result["failure"] else []
    return "  ".join(parts)


def print_means(rows: list[dict[str, Any]]) -> None:
    groups: dict[str, list[float]] = {}
    for row in rows:
        for name, ratio in row["ratios"].items():
            kind = "heavy" if f"{row['model']}:{row['batch']}" in HEAVY else "held out" if row["held_out"] else "fitted"
            label = f"{row['precision']}, {kind}, {name}"
            groups.setdefault(label, []).extend([ratio] if ratio else [])
    for label, ratios in groups.items():
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"{label}: a geometric mean of {mean:.2f} over {len(ratios)} cells, and at most {max(ratios):.2f}")


def parse_arguments() -> argparse.Namespace:
    parser = race.argument_parser(__doc__)
    parser.add_argument(
        "--cells", nargs="+", default=[*FITTED, *HELD_OUT, *HEAVY], metavar="MODEL:BATCH", help="default: all"
    )
    parser.add_argument("--precisions", nargs="+", default=["fp16"], choices=list(checks.TOLERANCES))
    parser.add_argument("--tuning", nargs="+", default=["none"], metavar="FILE", help="`none`, records, or both")
    workers.add_flags(parser)
    return race.parse_arguments(parser)


def main() -> int:
    arguments = parse_arguments()
    print(race.describe(arguments.device), flush=True)
    pairs = [name.split(":") for name in arguments.cells]
    cells = [Cell(model, int(batch), precision) for precision in arguments.precisions for model, batch in pairs]
    cells = [cell for cell in cells if cell.precision == "fp16" or cell.batch <= 2]
    settings = Settings(arguments.device.name, tuple(arguments.tuning), arguments.seconds)
    cells.sort(key=lambda cell: not cell.model.startswith(SLOW_TO_PREPARE))
    rows, work = [], partial(prepare, settings)
    for cell, results in workers.results(cells, work, arguments.workers, arguments.patience):
        rows.append(row_of(cell, results))
        print(describe(rows[-1]), flush=True)
        race.save(arguments.json, arguments.device, cells=rows)
    print_means(rows)
    return int(not all(ratio for row in rows for ratio in row["ratios"].values()))


if __name__ == "__main__":
    race.exit_with(main)
