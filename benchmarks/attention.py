"""Times long attention, causal and full, against PyTorch's fastest back end on a GPU or onnxruntime on a CPU.

    python benchmarks/attention.py

A GPU takes 4,096 tokens in fp16, and a CPU 2,048 in fp32. The heads of a token have 2,048 elements together.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cells
import checks
import cliffs
import contenders
import numpy as np
import pyopencl as cl
import race

from texelc.runtime.opencl import devices

WIDTH = 2048
BACK_ENDS = "FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"


def in_pytorch(feeds: dict[str, np.ndarray], is_causal: bool, back_end: str) -> race.Contender:
    import torch
    import torch_peer
    from torch.nn.attention import SDPBackend, sdpa_kernel

    operands = [torch.from_numpy(each).cuda() for each in feeds.values()]
    with sdpa_kernel(getattr(SDPBackend, back_end)):
        step = torch_peer.captured(
            partial(torch.nn.functional.scaled_dot_product_attention, *operands, is_causal=is_causal)
        )
    return race.Contender(lambda: (step(), torch.cuda.synchronize()), lambda: [step().cpu().numpy()])


def compare(device: cl.Device, depth: int, is_causal: bool, seconds: float, file: Path) -> tuple[race.Result, str]:
    """Returns our result, and a line that compares it with the fastest peer's."""
    on_cpu = race.is_cpu(device)
    tokens, precision, dtype = (2048, "fp32", "float32") if on_cpu else (4096, "fp16", "float16")
    shape, rng = (1, WIDTH // depth, tokens, depth), np.random.default_rng(0)
    feeds = {f"x{number}": rng.standard_normal(shape, "f").astype(dtype) for number in range(3)}
    model = partial(cliffs.model_of, "Attention", [shape] * 3, [], {"is_causal": int(is_causal)})
    file.write_bytes(model())
    expected, on_host = cells.peers_on_cpu(file, {name: each.astype("f") for name, each in feeds.items()})
    file.write_bytes(model(dtype))
    peers: dict[str, Callable[[], race.Contender]] = {
        name: partial(in_pytorch, feeds, is_causal, name) for name in BACK_ENDS
    }
    work = contenders.Workload("attention", file, feeds, cl.CommandQueue(devices.select(device).context))
    entries = (on_host if on_cpu else peers) | {
        "texelc": partial(contenders.prepare, work, contenders.Entry("texelc", precision, "resident", "auto"))
    }
    error = partial(checks.relative_error, expected=expected)
    results = race.race(entries, error, lambda _: checks.TOLERANCES[precision], seconds)
    ours = results.pop("texelc")
    if not (ratios := {name: ratio for name, each in results.items() if (ratio := ours.over(each))}):
        raise SystemExit(f"error: {ours.failure or 'no peer ran'}")
    fastest = max(ratios, key=ratios.__getitem__)
    return ours, f"{ours.milliseconds:.3f} ms, {ratios[fastest]:.2f}x {fastest.lower()}"


def main() -> int:
    arguments = race.parse_arguments(race.argument_parser(__doc__))
    print(race.describe(arguments.device), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for depth in 64, 128:
            case = partial(compare, arguments.device, depth, seconds=arguments.seconds, file=Path(folder, "model.onnx"))
            (full, first), (causal, second) = case(False), case(True)
            print(f"heads of {depth}: full {first}; causal {second}, and {causal.over(full):.2f} of full", flush=True)
    return 0


if __name__ == "__main__":
    race.exit_with(main)
