"""Measure a model's latency, and the time of each kernel."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import texelc
from texelc.runtime.common.files import replacing
from texelc.runtime.common.progress import printable, show_progress
from texelc.runtime.execute import measuring
from texelc.runtime.execute.session import Timing
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import description, devices
from texelc.tools.common import arrays, decoding, options
from texelc.tools.common.terminal import print_table

_SECONDS = 2.0
_FEWEST_RUNS, _MOST_RUNS, _PROFILED_RUNS = 5, 1000, 20
_NODES_SHOWN = 3


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    arrays.add_inputs(parser)
    parser.add_argument("--runs", type=options.count, metavar="N", help="timed runs (default: two seconds' worth)")
    parser.add_argument("--top", type=options.count, metavar="N", help="list only the N slowest kernels")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write one run as a trace that Perfetto opens")


def execute(args: argparse.Namespace) -> int:
    options.spare_model(args, args.trace)
    with options.open_model(args) as model:
        inputs = arrays.inputs_for(model, args)
        state, rates = model.new_state() if model.has_state else None, ""
        model.run(inputs, state)
        if state is not None and state.length and decoding.TOKENS in inputs:
            inputs, latencies, rates = _decode(model, state, inputs, args.runs)
        else:
            latencies = _latencies(lambda: model.run(inputs, state), args.runs)
        runs = model.profile(inputs, min(len(latencies), _PROFILED_RUNS), state)
        device, summary = devices.label(model.queue.device), options.summary(model)
        target = description.describe(model.queue.device)
        unchained = f", as {len(runs[0])} unchained launches" if len(runs[0]) > model.stats()["launches"] else ""
    if args.trace is not None:
        typical = sorted(runs, key=lambda run: sum(each.seconds for each in run))[len(runs) // 2]
        _write_trace(args.trace, device, typical)
    kernels = by_kernel(runs)
    _print_kernels(kernels, args.top, target)
    fastest, median, slow = np.percentile(latencies, (0, 50, 90)) * 1e3
    print(f"\n{printable(device)}: {summary}")
    print(f"kernels: {sum(each.seconds for each in kernels) * 1e3:.3f} ms{unchained}")
    print(
        f"latency: {median:.3f} ms with transfers "
        f"(median of {len(latencies)} runs; fastest {fastest:.3f}, 90th percentile {slow:.3f})"
    )
    print(rates, end="")
    return 0


def _decode(
    model: texelc.Model, state: texelc.State, prompt: Mapping[str, np.ndarray], runs: int | None
) -> tuple[dict[str, np.ndarray], list[float], str]:
    """Returns the inputs of the token after a prompt, its latencies, and the lines that give both rates."""
    length, step = state.length, decoding.after(state.length, prompt, 1)

    def run(inputs: Mapping[str, np.ndarray], held: int) -> None:
        state.truncate(held)
        model.run(inputs, state)

    whole = statistics.median(_latencies(lambda: run(prompt, 0), _FEWEST_RUNS))
    latencies = _latencies(lambda: run(step, length), runs)
    state.truncate(length)
    each, moved = statistics.median(latencies), sum(launch.traffic for launch in model.profile(step, 1, state)[0])
    bandwidth = measuring.bandwidth_gbs(model.queue)
    lines = (
        f"prompt: {length / whole:.1f} tokens a second, over {length} tokens\n"
        f"decode: {1 / each:.1f} tokens a second; its tensors pass at {moved / each * 1e-9:.1f} GB/s, "
        f"{moved / each * 1e-9 / bandwidth:.0%} of the {bandwidth:g} GB/s of a copy\n"
    )
    return step, latencies, lines


def _latencies(run: Callable[[], object], runs: int | None) -> list[float]:
    def timed() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    run()
    warm = timed()
    runs = runs or min(max(round(_SECONDS / warm), _FEWEST_RUNS), _MOST_RUNS)
    latencies = []
    for done in range(1, runs + 1):
        latencies.append(timed())
        show_progress("timing", done, runs)
    return latencies


def by_kernel(runs: Sequence[Sequence[Timing]]) -> list[Timing]:
    """The median time of each launch, with the stripes of a cascaded layer added up."""
    totals: dict[tuple[str, tuple[str, ...]], Timing] = {}
    for samples in zip(*runs, strict=True):
        launch = replace(samples[0], seconds=statistics.median(each.seconds for each in samples))
        if (earlier := totals.get((launch.kernel, launch.nodes))) is not None:
            launch = replace(
                earlier,
                seconds=earlier.seconds + launch.seconds,
                flops=earlier.flops + launch.flops,
                traffic=earlier.traffic + launch.traffic,
            )
        totals[launch.kernel, launch.nodes] = launch
    return list(totals.values())


def _print_kernels(kernels: list[Timing], top: int | None, target: Target) -> None:
    def ratio(amount: float, seconds: float) -> str:
        return f"{amount / seconds:.1f}" if amount and seconds else "-"

    total = sum(each.seconds for each in kernels)
    shown = kernels if top is None else sorted(kernels, key=lambda each: -each.seconds)[:top]
    rows = [["kernel", "ms", "%", "GFLOP/s", "GB/s", "% of roofline", "ONNX nodes"]]
    for each in shown:
        hidden = len(each.nodes) - _NODES_SHOWN
        rows.append(
            [
                each.kernel,
                f"{each.seconds * 1e3:.3f}",
                ratio(100 * each.seconds, total),
                ratio(each.flops * 1e-9, each.seconds),
                ratio(each.traffic * 1e-9, each.seconds),
                ratio(100 * target.roofline(each.flops, each.traffic), each.seconds),
                ", ".join(each.nodes[:_NODES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else ""),
            ]
        )
    print_table(rows, "<>>>>><")


def _write_trace(path: Path, device: str, run: Sequence[Timing]) -> None:
    """Chrome's trace event format, in microseconds."""
    events: list[dict[str, object]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": device}}]
    events += [
        {
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "name": each.kernel,
            "ts": round(each.start * 1e6, 3),
            "dur": round(each.seconds * 1e6, 3),
            "args": {"nodes": each.nodes, "flops": each.flops, "bytes": each.traffic},
        }
        for each in run
    ]
    with replacing(path) as file:
        file.write(json.dumps({"traceEvents": events}).encode())
