"""Times a two-layer bidirectional LSTM of 256 units against onnxruntime, or on an NVIDIA GPU against cuDNN.

python benchmarks/recurrent.py --steps 100
"""

import time
from functools import partial

import checks
import numpy as np
import onnx
import race
from onnx import numpy_helper
from sizes import resident

import texelc

HIDDEN, LAYERS = 256, 2
GRAPH = """<ir_version: 10, opset_import: ["" : 21]>
           lstm (float[steps, 1, 256] x0) => (float[steps, 1, 512] x2) {{ {} }}"""
LAYER = """y{0} = LSTM<hidden_size = 256, direction = "bidirectional">(x{0}, w{0}, r{0}, b{0})
           t{0} = Transpose<perm = [0, 2, 1, 3]>(y{0}) x{1} = Reshape(t{0}, shape)"""


def weights() -> dict[str, np.ndarray]:
    shapes = {}
    for layer in range(LAYERS):
        shapes |= {f"w{layer}": (2, 4 * HIDDEN, HIDDEN << layer), f"r{layer}": (2, 4 * HIDDEN, HIDDEN)}
        shapes[f"b{layer}"] = 2, 8 * HIDDEN
    rng = np.random.default_rng(0)
    return {name: rng.uniform(-1 / 16, 1 / 16, shape).astype("f") for name, shape in shapes.items()}


def model() -> bytes:
    source = onnx.parser.parse_model(GRAPH.format(" ".join(LAYER.format(n, n + 1) for n in range(LAYERS))))
    arrays = weights() | {"shape": np.array([0, 0, -1])}
    source.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return source.SerializeToString()


def cudnn(x: np.ndarray) -> race.Contender:
    """It runs inside a CUDA graph. PyTorch orders the gates otherwise than ONNX."""
    import torch
    import torch_peer

    class Layers(torch.nn.LSTM):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return super().forward(x)[0]

    module, arrays = Layers(HIDDEN, HIDDEN, LAYERS, bidirectional=True).requires_grad_(False), weights()
    for name, parameter in module.named_parameters():
        kind, side, layer, *backward = name.split("_")
        array = arrays[{"ih": "w", "hh": "r"}[side] + layer[1] if kind == "weight" else f"b{layer[1]}"][len(backward)]
        array = array.reshape(2, -1)[int(side == "hh")] if kind == "bias" else array
        parameter.copy_(torch.from_numpy(array.reshape(4, -1)[[0, 2, 3, 1]].reshape(parameter.shape)))
    return torch_peer.Model(module, ["x0"], "cuda", "fp32").contender({"x0": x}, graph=True, transfers=False)


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 1000])
    arguments, source = race.parse_arguments(parser), model()
    print(race.describe(arguments.device), flush=True)
    session = checks.session(source, checks.HOST_THREADS)
    for steps in arguments.steps:
        feeds = {"x0": np.random.default_rng(0).standard_normal((steps, 1, HIDDEN), np.float32)}
        start, compiled = time.perf_counter(), texelc.compile(source, arguments.device)
        compiled.run(feeds)
        first, expected = time.perf_counter() - start, session.run(None, feeds)
        on_host = partial(race.Contender, *[partial(session.run, None, feeds)] * 2)
        peer = partial(cudnn, feeds["x0"]) if "NVIDIA" in arguments.device.name else on_host
        entries = {"texelc": partial(resident, compiled, feeds, expected[0]), "peer": peer}
        error = partial(checks.relative_error, expected=expected)
        ours, theirs = race.race(entries, error, lambda _: checks.TOLERANCES["fp32"], arguments.seconds).values()
        timing = ours.failure or theirs.failure or f"{ours.over(theirs):.2f}x of {theirs.milliseconds:.2f} ms"
        print(f"{steps} steps: {timing}; {compiled.stats()['launches']} launches, first result after {first:.1f} s")
    return 0


if __name__ == "__main__":
    race.exit_with(main)
