"""Seeded convolutional networks: chains with residual blocks, concatenations, pools and resizes."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Network:
    """Each method adds nodes and returns the name of their result. `shapes` knows every shape."""

    def __init__(self, shape, seed=0):
        self.rng = np.random.default_rng(seed)
        self.shapes = {"x": tuple(shape)}
        self.feeds = {"x": self.rng.standard_normal(shape, np.float32)}
        self._nodes, self._weights = [], []

    def node(self, op_type, inputs, shape=None, **attributes):
        name = f"{op_type}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        self.shapes[name] = tuple(shape or self.shapes[inputs[0]])
        return name

    def constant(self, array):
        self._weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self._weights)}"))
        return self._weights[-1].name

    def _window(self, x, channels, kernel, stride, dilation, pads):
        """`pads` are the top and the bottom one. Only the height is strided or dilated."""
        batch, _, height, width = self.shapes[x]
        extent = (kernel - 1) * dilation + 1
        top, bottom = pads or (extent // 2, (extent - 1) // 2)
        sides = {"pads": [top, kernel // 2, bottom, (kernel - 1) // 2], "strides": [stride, 1]}
        shape = batch, channels, (height + top + bottom - extent) // stride + 1, width
        return {"shape": shape, "kernel_shape": [kernel] * 2, **sides}

    def conv(self, x, channels=None, kernel=3, stride=1, dilation=1, pads=None, group=1):
        inputs = self.shapes[x][1] // group
        channels = channels or self.shapes[x][1]
        weight = self.rng.standard_normal((channels, inputs, kernel, kernel), np.float32) / (kernel * inputs**0.5)
        window = self._window(x, channels, kernel, stride, dilation, pads)
        return self.node("Conv", [x, self.constant(weight)], dilations=[dilation, 1], group=group, **window)

    def pool(self, x, op_type="MaxPool", kernel=3, stride=2):
        return self.node(op_type, [x], **self._window(x, self.shapes[x][1], kernel, stride, 1, None))

    def resize(self, x, height, mode="nearest"):
        shape = (*self.shapes[x][:2], height, self.shapes[x][3])
        return self.node("Resize", [x, "", "", self.constant(np.array(shape))], shape, mode=mode)

    def concat(self, *parts, axis=1):
        shape = list(self.shapes[parts[0]])
        shape[axis] = sum(self.shapes[part][axis] for part in parts)
        return self.node("Concat", parts, shape, axis=axis)

    def add(self, *terms):
        return self.node("Add", terms)

    def model(self, *outputs):
        x, *results = (helper.make_tensor_value_info(n, TensorProto.FLOAT, self.shapes[n]) for n in ("x", *outputs))
        graph = helper.make_graph(self._nodes, "network", [x], results, self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _block(net, x):
    def pick(*choices):
        return choices[net.rng.integers(len(choices))]

    channels, height = net.shapes[x][1:3]
    other, stride = pick(3, 4, 6, 8, 16), pick(1, 1, 2, 3) if height > 16 else 1
    match pick(
        "conv", "conv", "depthwise", "pool", "resize", "residual", "residual", "projection", "concat", "hourglass"
    ):
        case "conv":
            pads = pick(None, (0, 0), (2, 0), (0, 3)) if height > 16 else None
            return net.node("Relu", [net.conv(x, other, pick(1, 2, 3, 5), stride, pick(1, 1, 2), pads)])
        case "depthwise":
            return net.conv(x, None, 3, stride, pick(1, 2), group=channels)
        case "pool":
            return net.pool(x, pick("MaxPool", "AveragePool"), pick(2, 3), stride)
        case "resize":
            return net.resize(
                x, pick(2 * height, height * 3 // 2) if height < 32 else height // 2, pick("nearest", "linear")
            )
        case "residual":
            return net.node("Tanh", [net.add(net.conv(net.conv(x, other, pick(1, 3)), channels, pick(1, 3)), x)])
        case "projection":
            return net.add(net.conv(x, other, 1, stride), net.conv(net.conv(x, 8, 3, stride), other, 1))
        case "concat":
            return net.concat(net.conv(x, other, 1), pick(x, net.pool(x, stride=1)), axis=1)
        case "hourglass":
            return net.add(net.resize(net.conv(net.pool(x)), height), x)


def random_network(seed, blocks=4):
    """A model and its feeds. Now and then, an inner tensor is an output too."""
    rng = np.random.default_rng(seed)
    net = Network([int(rng.integers(*span)) for span in ((1, 3), (1, 7), (20, 50), (3, 12))], seed)
    results = [net.conv("x", 8)]
    for _ in range(blocks):
        results.append(_block(net, results[-1]))
    inner = [results[rng.integers(blocks)]] if rng.random() < 0.2 else []
    return net.model(net.conv(results[-1], 2), *inner), net.feeds
