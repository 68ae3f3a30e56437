"""The decoder of llama.py in PyTorch, with a static cache."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from zoo.llama import EPSILON, Llama


def _unpacked(weights: Mapping[str, np.ndarray]) -> Iterator[tuple[str, Tensor]]:
    for name, array in weights.items():
        if name.endswith("_codes"):
            pairs, name = torch.from_numpy(array).cuda(), name.removesuffix("_codes")
            codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).half() - 8
            yield name, (codes * torch.from_numpy(weights[f"{name}_scales"]).cuda()[..., None]).flatten(1)
        elif not name.endswith("_scales"):
            yield name, torch.from_numpy(array).cuda()


class Decoder(nn.Module):
    def __init__(self, shape: Llama, weights: Mapping[str, np.ndarray], rows: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = shape
        self.w = nn.ParameterDict({name: each.to(dtype) for name, each in _unpacked(weights)})
        self.requires_grad_(False)
        for layer in range(2 * shape.layers):
            cache = torch.zeros(1, shape.kv_heads, rows, shape.depth, dtype=dtype, device="cuda")
            self.register_buffer(f"cache{layer}", cache)

    def _norm(self, x: Tensor, scale: str) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], eps=EPSILON).to(x.dtype) * self.w[scale]

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        (low, high), cos, sin = x.chunk(2, -1), self.w["cos"][positions], self.w["sin"][positions]
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Returns the logits of the last token."""
        shape, w, x = self.shape, self.w, self.w["embedding"][tokens][None]
        for n in range(shape.layers):
            keys, values = (self.get_buffer(f"cache{2 * n + side}") for side in range(2))
            heads = functional.linear(self._norm(x, f"before{n}"), w[f"qkv{n}"]).unflatten(-1, (-1, shape.depth))
            query, key, value = heads.transpose(1, 2).split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
            keys[:, :, positions], values[:, :, positions] = self._rotated(key, positions), value
            visible = torch.arange(keys.shape[2], device=x.device) <= positions[:, None]
            y = functional.scaled_dot_product_attention(
                self._rotated(query, positions), keys, values, visible, enable_gqa=True
            )
            x = x + functional.linear(y.transpose(1, 2).flatten(2), w[f"out{n}"])
            b = self._norm(x, f"after{n}")
            gated = functional.silu(functional.linear(b, w[f"gate{n}"])) * functional.linear(b, w[f"up{n}"])
            x = x + functional.linear(gated, w[f"down{n}"])
        return functional.linear(self._norm(x[0, -1], "norm"), w["embedding"])
