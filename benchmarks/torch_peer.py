"""PyTorch as a peer, at its best.

torch.compile freezes the weights, cuDNN searches for its fastest algorithms, fp16 runs channels-last, and TF32 is off
so that fp32 means the same on both sides.
"""

import operator
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
import torch._inductor.config
from onnx import helper, numpy_helper
from race import Contender
from torch import Tensor, fx, nn
from zoo import bert
from zoo.builder import parameter

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_tf32 = False
torch._inductor.config.freezing = True

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def from_onnx(file: Path, device: str, precision: str) -> "Model":
    """Rebuilds one of the seeded CNNs, or MiniLM, from its file."""
    graph = onnx.load(file).graph
    names = [value.name for value in graph.input]
    return Model(MiniLM(graph) if tuple(names) == bert.INPUTS else _cnn(graph), names, device, precision)


class Model:
    """A module on a PyTorch device. `names` are the keys of its inputs in the feeds."""

    def __init__(self, module: nn.Module, names: list[str], device: str, precision: str) -> None:
        self._names, self._device, self._half = names, device, precision == "fp16"
        self._module = module.eval().to(device)
        for parameter_ in self._module.half().parameters() if self._half else ():
            parameter_.data = self._stored(parameter_.data)

    def contender(
        self, feeds: dict[str, np.ndarray], *, graph: bool, transfers: bool, compiled: bool = False
    ) -> Contender:
        on_gpu = self._device == "cuda"
        if graph and not on_gpu:
            raise ValueError("a CUDA graph needs a CUDA device")
        host = [torch.from_numpy(feeds[name]) for name in self._names]
        inputs = [self._stored(x.to(self._device, copy=True)) for x in host]
        module = torch.compile(self._module, dynamic=False) if compiled else self._module
        forward = torch.no_grad()(lambda: module(*inputs))
        step = captured(forward) if graph else forward
        wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize

        def on_device() -> None:
            step()
            wait()

        def with_transfers() -> list[np.ndarray]:
            for stored, x in zip(inputs, host, strict=True):
                # A copy that changes the type would otherwise convert on the host.
                stored.copy_(x if x.dtype == stored.dtype else x.to(self._device))
            return [step().float().cpu().numpy()]

        details = {"device": torch.cuda.get_device_name() if on_gpu else "CPU"}
        return Contender(with_transfers if transfers else on_device, with_transfers, details)

    def _stored(self, x: Tensor) -> Tensor:
        if self._half and x.is_floating_point():
            return x.half().contiguous(memory_format=_CHANNELS_LAST.get(x.dim(), torch.contiguous_format))
        return x


class MiniLM(nn.Module):
    """transformers' BertModel with its default attention."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(
            vocab_size=bert.VOCABULARY,
            hidden_size=bert.HIDDEN,
            num_hidden_layers=bert.LAYERS,
            num_attention_heads=bert.HEADS,
            intermediate_size=bert.INTERMEDIATE,
        )
        self.bert = BertModel(config, add_pooling_layer=False)
        weights = _constants(graph)
        for node in graph.node:
            # The export transposed each linear layer's weight, and only the node still bears its name.
            if node.op_type == "MatMul" and node.input[1] in weights:
                weights[parameter(node.name.removesuffix("/MatMul"), "weight")] = weights[node.input[1]].T
        self.bert.load_state_dict({name: weights[name] for name in self.bert.state_dict()})

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        # Given a 2D mask, transformers would wait for the device to learn whether there is any padding.
        mask = attention_mask.bool()[:, None, None, :].expand(-1, 1, input_ids.shape[1], -1)
        return self.bert(input_ids, attention_mask=mask, token_type_ids=token_type_ids).last_hidden_state


def captured(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Records `forward` as a CUDA graph, after cuDNN's search has run on a side stream.

    The graph holds raw pointers, so what it returns keeps `forward` alive, with its weights and inputs.
    """
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            forward()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward()

    def replay(_owner: object = forward) -> Tensor:
        graph.replay()
        return output

    return replay


def _cnn(graph: onnx.GraphProto) -> nn.Module:
    """Straight-line calls of `nn` layers: what torch.fx leaves of a torchvision model once it is folded."""
    constants = _constants(graph)
    root, code = nn.Module(), fx.Graph()
    values = {graph.input[0].name: code.placeholder("x")}
    for index, node in enumerate(graph.node):
        if node.op_type == "Constant":
            continue
        operands = tuple(values[name] for name in node.input if name in values)
        weights = [constants[name] for name in node.input if name in constants]
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Add":
            result = code.call_function(operator.add, operands)
        elif node.op_type == "BatchNormalization":
            result = operands[0]
            _fold(root.get_submodule(result.target), *weights, **attributes)
        else:
            root.add_module(f"layer{index}", _LAYERS[node.op_type](*weights, **attributes))
            result = code.call_module(f"layer{index}", operands)
        values[node.output[0]] = result
    code.output(values[graph.output[0].name])
    return fx.GraphModule(root, code)


def _constants(graph: onnx.GraphProto) -> dict[str, Tensor]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return {name: torch.from_numpy(numpy_helper.to_array(tensor).copy()) for name, tensor in tensors.items()}


def _conv(weight: Tensor, *, kernel_shape: list[int], strides: list[int], pads: list[int], group: int) -> nn.Module:
    width, channels = weight.shape[:2]
    conv = nn.Conv2d(channels * group, width, kernel_shape, strides, pads[:2], groups=group, bias=False, device="meta")
    conv.weight = nn.Parameter(weight)
    return conv


def _fold(conv: nn.Module, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float) -> None:
    conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(conv.weight, None, mean, variance, epsilon, scale, bias)


def _linear(weight: Tensor, bias: Tensor, *, transB: int) -> nn.Module:
    weight = weight if transB else weight.T
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), nn.Parameter(bias)
    return linear


_LAYERS: dict[str, Callable[..., nn.Module]] = {
    "Clip": lambda low, high: nn.Hardtanh(low.item(), high.item(), inplace=True),
    "Conv": _conv,
    "Flatten": lambda axis: nn.Flatten(axis),
    "Gemm": _linear,
    "GlobalAveragePool": partial(nn.AdaptiveAvgPool2d, 1),
    "MaxPool": lambda kernel_shape, strides, pads: nn.MaxPool2d(kernel_shape, strides, pads[:2]),
    "Relu": partial(nn.ReLU, inplace=True),
}
