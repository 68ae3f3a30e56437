"""texelc and its peers, each made ready to run one model on one set of inputs."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import checks
import numpy as np
import pyopencl as cl
import pyopencl.array
from race import Contender, is_cpu

import texelc


@dataclass(frozen=True)
class Workload:
    model: str
    file: Path
    feeds: dict[str, np.ndarray]
    queue: cl.CommandQueue


@dataclass(frozen=True)
class Entry:
    """A contender and its settings. `data` is "transfers" (from and to numpy, each run) or "resident"."""

    name: str
    precision: str
    data: str
    memory: str | None = None
    tuning: str | None = None

    def __str__(self) -> str:
        memory = None if self.memory == "auto" else self.memory
        tuning = self.tuning and Path(self.tuning).name
        return " ".join(filter(None, [self.name, self.precision, self.data, memory, tuning]))


@dataclass(frozen=True)
class Peer:
    package: str
    prepare: Callable[[Workload, Entry], Contender]
    default_on_cpu: bool = False
    only_precision: str | None = None
    only_data: str | None = None
    only_models: tuple[str, ...] | None = None


def default_peers(device: cl.Device) -> list[str]:
    suited = [name for name, peer in PEERS.items() if peer.default_on_cpu == is_cpu(device)]
    return [name for name in suited if importlib.util.find_spec(PEERS[name].package)]


def rivals(ours: Entry, peers: list[str], model: str) -> list[Entry]:
    """Each peer that can run the model, with the settings nearest to ours."""
    return [
        Entry(name, peer.only_precision or ours.precision, peer.only_data or ours.data)
        for name, peer in PEERS.items()
        if name in peers and (peer.only_models is None or model in peer.only_models)
    ]


def prepare(work: Workload, entry: Entry) -> Contender:
    if entry.name == "texelc":
        return _texelc(work, entry)
    peer = PEERS[entry.name]
    contender = peer.prepare(work, entry)
    contender.details["version"] = importlib.metadata.version(peer.package)
    return contender


def _texelc(work: Workload, entry: Entry) -> Contender:
    model = texelc.compile(
        work.file,
        device=work.queue,
        shapes={name: array.shape for name, array in work.feeds.items()},
        precision=entry.precision,
        memory=entry.memory,
        tuning=entry.tuning,
    )
    first = model.run(work.feeds)
    if entry.data == "transfers":
        return Contender(
            partial(model.run, work.feeds), lambda: [*model.run(work.feeds).values()], model.stats(), model
        )
    inputs = {name: cl.array.to_device(work.queue, array) for name, array in work.feeds.items()}
    outputs = {name: cl.array.to_device(work.queue, np.zeros_like(array)) for name, array in first.items()}
    binding = model.bind(inputs, outputs)

    def fetch() -> list[np.ndarray]:
        binding.run().wait()
        return [array.get() for array in outputs.values()]

    return Contender(lambda: binding.run().wait(), fetch, model.stats(), model)


def _onnxruntime(work: Workload, entry: Entry) -> Contender:
    device = work.queue.device
    threads = device.max_compute_units if is_cpu(device) else checks.HOST_THREADS
    run = partial(checks.session(work.file, threads).run, None, work.feeds)
    return Contender(run, run, {"device": f"{threads} CPU threads"})


def _torch(work: Workload, entry: Entry, *, graph: bool, compiled: bool = False) -> Contender:
    import torch_peer

    model = torch_peer.from_onnx(work.file, "cpu" if is_cpu(work.queue.device) else "cuda", entry.precision)
    return model.contender(work.feeds, graph=graph, transfers=entry.data == "transfers", compiled=compiled)


def _tinygrad(work: Workload, entry: Entry) -> Contender:
    os.environ["DEV"] = "CL"  # tinygrad reads this when it is imported.
    from tinygrad import Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    runner = OnnxRunner(work.file)
    jitted = TinyJit(lambda **feeds: [y.realize() for y in runner(feeds).values()], prune=True)

    def upload() -> dict[str, Any]:
        return {name: Tensor(array).realize() for name, array in work.feeds.items()}

    def with_transfers() -> list[np.ndarray]:
        return [y.numpy() for y in jitted(**upload())]

    def on_device() -> list[Any]:
        outputs = jitted(**resident)
        Device["CL"].synchronize()
        return outputs

    resident = upload()
    for _ in range(2):  # The first call compiles and the second records.
        on_device()
    details = {"device": Device["CL"].device_name}
    if entry.data == "transfers":
        return Contender(with_transfers, with_transfers, details)
    return Contender(on_device, lambda: [y.numpy() for y in on_device()], details)


_IN_TORCH = ("resnet50", "mobilenetv2", "minilm", "minilm-seeded")
PEERS = {
    "onnxruntime": Peer("onnxruntime", _onnxruntime, default_on_cpu=True, only_precision="fp32", only_data="transfers"),
    "torch-eager": Peer("torch", partial(_torch, graph=False), only_models=_IN_TORCH),
    "torch-graph": Peer("torch", partial(_torch, graph=True), only_models=_IN_TORCH),
    "torch-compile": Peer("torch", partial(_torch, graph=True, compiled=True), only_models=_IN_TORCH),
    "tinygrad": Peer("tinygrad", _tinygrad, only_precision="fp32"),
}
