"""A small model with each kind of layer that the passes treat specially."""

import numpy as np
import onnx
from onnx import numpy_helper

_TEXT = """
<ir_version: 10, opset_import: ["" : 17]>
classifier (float[n, 3, h, w] input) => (float[n, 1000] output) {
    [stem] a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(input, stem_weight)
    [norm] b = BatchNormalization(a, scale, shift, shift, scale)
    [relu] c = Relu(b)
    [depthwise] d = Conv<group = 8, pads = [1, 1, 1, 1]>(c, depthwise_weight)
    [residual] e = Add(d, c)
    [pool] f = GlobalAveragePool(e)
    [flatten] g = Flatten(f)
    [head] logits = MatMul(g, head_weight)
    [softmax] output = Softmax(logits)
}
"""
_WEIGHTS = {
    "stem_weight": (8, 3, 3, 3),
    "scale": (8,),
    "shift": (8,),
    "depthwise_weight": (8, 1, 3, 3),
    "head_weight": (8, 1000),
}


def classifier():
    model, rng = onnx.parser.parse_model(_TEXT), np.random.default_rng(0)
    for name, shape in _WEIGHTS.items():
        array = rng.uniform(0.5 if name == "scale" else -1, 1, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model
