"""A decoder of Llama-3.2-1B's shape with seeded weights, in the form that onnxruntime-genai's builder writes.

Each weight is a 4-bit code times a scale for each 32 terms. So `quantize="int4"` loses nothing, and one reference
serves both precisions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

BLOCK, EPSILON, POSITIONS = 32, 1e-5, 4096


@dataclass(frozen=True)
class Llama:
    layers: int = 16
    hidden: int = 2048
    heads: int = 32
    kv_heads: int = 8
    depth: int = 64
    inner: int = 8192
    vocabulary: int = 128256

    def matrices(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """Yields the name and the `[outputs, inputs]` of each."""
        yield "embedding", (self.vocabulary, self.hidden)
        for layer in range(self.layers):
            yield f"qkv{layer}", ((self.heads + 2 * self.kv_heads) * self.depth, self.hidden)
            yield f"out{layer}", (self.hidden, self.heads * self.depth)
            yield from ((f"{name}{layer}", (self.inner, self.hidden)) for name in ("gate", "up"))
            yield f"down{layer}", (self.hidden, self.inner)

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        rng = np.random.default_rng(0)
        for name, (outputs, inputs) in self.matrices():
            codes = rng.integers(-7, 8, (outputs, inputs // BLOCK, BLOCK), np.int8)
            codes[..., 0] = 8 * rng.choice(np.int8([-1, 1]), codes.shape[:2])
            scale = 2.0 ** round(np.log2(0.15 / inputs**0.5))
            yield name, (np.arange(-8, 9) * scale).astype(np.float16)[codes + 8].reshape(outputs, inputs)
        for name in "norm", *(f"{kind}{layer}" for layer in range(self.layers) for kind in ("before", "after")):
            yield name, rng.uniform(0.5, 1.5, self.hidden).astype(np.float16)
        angles = np.outer(np.arange(POSITIONS), 500000.0 ** -(np.arange(0, self.depth, 2) / self.depth))
        yield from (("cos", np.cos(angles).astype(np.float16)), ("sin", np.sin(angles).astype(np.float16)))

    def _nodes(self) -> str:
        def norm(result: str, x: str, scale: str) -> str:
            return f"{result} = SimplifiedLayerNormalization<axis = -1, epsilon = {EPSILON:f}>({x}, {scale})"

        lines = [
            "x0 = Gather(embedding, input_ids)  one = Constant<value_ints = [1]>()",
            "seen = ReduceSum<keepdims = 0>(attention_mask, one)  last = Sub(seen, one)  lasts = Cast<to = 6>(last)",
            "length = Shape<start = 1>(attention_mask)  scalar = Squeeze(length)  total = Cast<to = 6>(scalar)",
            *(f"{name}_t = Transpose({name})" for name, _ in self.matrices()),
        ]
        for n in range(self.layers):
            attention = f"do_rotary = 1, num_heads = {self.heads}, kv_num_heads = {self.kv_heads}"
            lines += [
                f"{norm(f'a{n}', f'x{n}', f'before{n}')}  q{n} = MatMul(a{n}, qkv{n}_t)",
                f"y{n}, present_key_{n}, present_value_{n} = com.microsoft.GroupQueryAttention<{attention}>"
                f'(q{n}, "", "", past_key_{n}, past_value_{n}, lasts, total, cos, sin)',
                f"o{n} = MatMul(y{n}, out{n}_t)  r{n} = Add(x{n}, o{n})  {norm(f'b{n}', f'r{n}', f'after{n}')}",
                f"g{n} = MatMul(b{n}, gate{n}_t)  u{n} = MatMul(b{n}, up{n}_t)  s{n} = Sigmoid(g{n})",
                f"t{n} = Mul(g{n}, s{n})  m{n} = Mul(t{n}, u{n})  d{n} = MatMul(m{n}, down{n}_t)",
                f"x{n + 1} = Add(r{n}, d{n})",
            ]
        return "\n".join([*lines, norm("z", f"x{self.layers}", "norm"), "logits = MatMul(z, embedding_t)"])

    def save(self, file: Path) -> None:
        """Writes the model, with its weights in a file beside it."""
        caches = [f"{kind}_{layer}" for layer in range(self.layers) for kind in ("key", "value")]
        pasts, presents = (
            ", ".join(f"float16[1, {self.kv_heads}, {rows}, {self.depth}] {side}_{name}" for name in caches)
            for side, rows in (("past", "past"), ("present", "total"))
        )
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> '
            f"llama (int64[1, new] input_ids, int64[1, total] attention_mask, {pasts}) "
            f"=> (float16[1, new, {self.vocabulary}] logits, {presents}) {{ {self._nodes()} }}"
        )
        with file.with_suffix(".data").open("wb") as data:
            for name, array in self.weights():
                tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=TensorProto.FLOAT16)
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in ("location", Path(data.name).name), ("offset", data.tell()), ("length", array.nbytes):
                    tensor.external_data.add(key=key, value=str(value))
                array.tofile(data)
        onnx.save(model, file)


def read_weights(file: Path) -> dict[str, np.ndarray]:
    """Maps the weights that `Llama.save` wrote."""
    tensors = onnx.load(file, load_external_data=False).graph.initializer
    return {
        each.name: np.memmap(
            file.with_suffix(".data"), np.float16, "c", int(each.external_data[1].value), tuple(each.dims)
        )
        for each in tensors
    }
