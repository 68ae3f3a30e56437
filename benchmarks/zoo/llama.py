"""Decoders with seeded weights, as onnxruntime-genai's builder writes them. The default shape is Llama-3.2-1B's.

Each weight is a 4-bit code times a scale for each 32 terms. So one reference serves a file in fp16 and one in
4 bits.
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
    experts: int = 0
    active: int = 0
    """With `experts`, each layer's MLP is a mixture, and a token takes so many of them."""
    dtype: str = "float16"
    is_packed: bool = False
    """The products are MatMulNBits and QMoE in 4 bits. They may round their inputs to 8 bits, as the builder's do."""

    def matrices(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yields the name and the `[outputs, inputs]` of each, after any axis of experts."""
        yield "embedding", (self.vocabulary, self.hidden)
        for layer in range(self.layers):
            yield f"qkv{layer}", ((self.heads + 2 * self.kv_heads) * self.depth, self.hidden)
            yield f"out{layer}", (self.hidden, self.heads * self.depth)
            if self.experts:
                yield f"router{layer}", (self.experts, self.hidden)
                yield f"both{layer}", (self.experts, 2 * self.inner, self.hidden)
                yield f"down{layer}", (self.experts, self.hidden, self.inner)
            else:
                yield from ((f"{name}{layer}", (self.inner, self.hidden)) for name in ("gate", "up"))
                yield f"down{layer}", (self.hidden, self.inner)

    def _drawn(self, rng: np.random.Generator, shape: tuple[int, ...], is_plain: bool) -> dict[str, np.ndarray]:
        """Returns the arrays of one matrix, by the endings of their names."""
        *outputs, inputs = shape
        codes = rng.integers(-7, 8, (*outputs, inputs // BLOCK, BLOCK), np.int8)
        codes[..., 0] = 8 * rng.choice(np.int8([-1, 1]), codes.shape[:-1])
        scale = 2.0 ** round(np.log2(0.15 / inputs**0.5))
        arrays = {"": (np.arange(-8, 9) * scale).astype(self.dtype)[codes + 8].reshape(shape)} if is_plain else {}
        if self.is_packed:
            signs = -np.sign(codes[..., :1])
            nibbles = (codes * signs + 8).astype(np.uint8)
            pairs = nibbles[..., ::2] | nibbles[..., 1::2] << 4
            arrays["_codes"] = pairs if len(outputs) == 1 else pairs.reshape(*outputs, -1)
            arrays["_scales"] = (signs[..., 0] * scale).astype(self.dtype)
        return arrays

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """Drawing is slow. So the matrices of each layer are those of the first, with their rows rolled."""
        rng, drawn = np.random.default_rng(0), {}
        for number, (name, shape) in enumerate(self.matrices()):
            if (kind := name.rstrip("0123456789")) not in drawn:
                drawn[kind] = self._drawn(rng, shape, name == "embedding" or not self.is_packed)
            yield from ((name + end, np.roll(each, number, len(shape) - 2)) for end, each in drawn[kind].items())
        for name in "norm", *(f"{kind}{layer}" for layer in range(self.layers) for kind in ("before", "after")):
            yield name, rng.uniform(0.5, 1.5, self.hidden).astype(self.dtype)
        angles = np.outer(np.arange(POSITIONS), 500000.0 ** -(np.arange(0, self.depth, 2) / self.depth))
        yield from (("cos", np.cos(angles).astype(self.dtype)), ("sin", np.sin(angles).astype(self.dtype)))

    def _product(self, result: str, x: str, name: str) -> str:
        if not self.is_packed:
            return f"{name}_t = Transpose({name})  {result} = MatMul({x}, {name}_t)"
        attributes = "N = {}, K = {}, block_size = {}, accuracy_level = 4".format(*dict(self.matrices())[name], BLOCK)
        return f"{result} = com.microsoft.MatMulNBits<{attributes}>({x}, {name}_codes, {name}_scales)"

    def _mlp(self, n: int) -> list[str]:
        """Returns the nodes that make `d` from `b`."""
        if not self.experts:
            return [
                *(self._product(f"{name[0]}{n}", f"b{n}", f"{name}{n}") for name in ("gate", "up")),
                f"s{n} = Sigmoid(g{n})  t{n} = Mul(g{n}, s{n})  m{n} = Mul(t{n}, u{n})",
                self._product(f"d{n}", f"m{n}", f"down{n}"),
            ]
        attributes = f'k = {self.active}, normalize_routing_weights = 1, activation_type = "swiglu", swiglu_fusion = 1'
        node = f'MoE<{attributes}>(b{n}, l{n}, both{n}, "", down{n})'
        if self.is_packed:
            weights = ', "", '.join(f"{name}{n}_codes, {name}{n}_scales" for name in ("both", "down"))
            node = f"QMoE<{attributes}, block_size = {BLOCK}, accuracy_level = 4>(b{n}, l{n}, {weights})"
        return [
            self._product(f"e{n}", f"b{n}", f"router{n}"),
            f"rows{n} = Constant<value_ints = [-1, {self.experts}]>()  l{n} = Reshape(e{n}, rows{n})",
            f"d{n} = com.microsoft.{node}",
        ]

    def _nodes(self) -> str:
        def norm(result: str, x: str, scale: str) -> str:
            return f"{result} = SimplifiedLayerNormalization<axis = -1, epsilon = {EPSILON:f}>({x}, {scale})"

        lines = [
            "x0 = Gather(embedding, input_ids)  one = Constant<value_ints = [1]>()",
            "seen = ReduceSum<keepdims = 0>(attention_mask, one)  last = Sub(seen, one)  lasts = Cast<to = 6>(last)",
            "length = Shape<start = 1>(attention_mask)  scalar = Squeeze(length)  total = Cast<to = 6>(scalar)",
        ]
        for n in range(self.layers):
            attention = f"do_rotary = 1, num_heads = {self.heads}, kv_num_heads = {self.kv_heads}"
            lines += [
                norm(f"a{n}", f"x{n}", f"before{n}"),
                self._product(f"q{n}", f"a{n}", f"qkv{n}"),
                f"y{n}, present_key_{n}, present_value_{n} = com.microsoft.GroupQueryAttention<{attention}>"
                f'(q{n}, "", "", past_key_{n}, past_value_{n}, lasts, total, cos, sin)',
                self._product(f"o{n}", f"y{n}", f"out{n}"),
                f"r{n} = Add(x{n}, o{n})  {norm(f'b{n}', f'r{n}', f'after{n}')}",
                *self._mlp(n),
                f"x{n + 1} = Add(r{n}, d{n})",
            ]
        return "\n".join([*lines, norm("z", f"x{self.layers}", "norm"), self._product("logits", "z", "embedding")])

    def save(self, file: Path) -> None:
        """Writes the model, with its weights in a file beside it."""
        caches = [f"{kind}_{layer}" for layer in range(self.layers) for kind in ("key", "value")]
        element = self.dtype.removesuffix("32")
        pasts, presents = (
            ", ".join(f"{element}[1, {self.kv_heads}, {rows}, {self.depth}] {side}_{name}" for name in caches)
            for side, rows in (("past", "past"), ("present", "total"))
        )
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> '
            f"llama (int64[1, new] input_ids, int64[1, total] attention_mask, {pasts}) "
            f"=> ({element}[1, new, {self.vocabulary}] logits, {presents}) {{ {self._nodes()} }}"
        )
        with file.with_suffix(".data").open("wb") as data:
            for name, array in self.weights():
                code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=code)
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in ("location", Path(data.name).name), ("offset", data.tell()), ("length", array.nbytes):
                    tensor.external_data.add(key=key, value=str(value))
                array.tofile(data)
        onnx.save(model, file)


LLAMA_8B = Llama(layers=32, hidden=4096, depth=128, inner=14336, is_packed=True)
SMOLLM2 = Llama(layers=30, hidden=576, heads=9, kv_heads=3, inner=1536, vocabulary=49152)


def read_weights(file: Path) -> dict[str, np.ndarray]:
    """Maps the weights that `Llama.save` wrote."""
    data, found = file.with_suffix(".data"), {}
    for each in onnx.load(file, load_external_data=False).graph.initializer:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(each.data_type)
        found[each.name] = np.memmap(data, dtype, "c", int(each.external_data[1].value), tuple(each.dims))
    return found
