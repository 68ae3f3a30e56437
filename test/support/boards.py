"""Small models for a board, and the jobs that run them in a process that has one of the `awkward` drivers."""

import ctypes
import mmap
import os
import warnings

import numpy as np

import texelc
from support import awkward, exported
from support.networks import Network
from support.onnx_graphs import parsed, random


def cnn():
    """Returns a stem, two inverted residual blocks and a classifier, with its feeds."""
    net = Network((1, 3, 48, 48))
    x = net.node("Relu", [net.conv("x", 16)])
    for _ in range(2):
        wide = net.node("Relu", [net.conv(x, 64, 1)])
        x = net.add(x, net.conv(net.node("Relu", [net.conv(wide, group=64)]), 16, 1))
    pooled = net.node("GlobalAveragePool", [net.conv(net.pool(x), 32)], (1, 32, 1, 1))
    return net.model(net.conv(pooled, 10, 1)), net.feeds


def detector(side=64):
    """Returns a model that gives a box for each cell of 8 by 8 pixels, and keeps those that survive suppression."""
    cells = side // 8
    centres = (np.indices((cells, cells), np.float32).reshape(2, -1)[::-1].T + 0.5) * 8
    return parsed(
        f"""g (float[1, 3, {side}, {side}] images) => (float[n, 4] boxes, float[n] scores) {{
            a = Conv<strides = [4, 4]>(images, first) b = Relu(a)
            c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(b, second) d = Sigmoid(c)
            e = Reshape(d, rows) f = Transpose(e) sides, score = Split<axis = 1>(f, parts)
            reach = Mul(sides, signs) corners = Add(reach, centres)
            all = Unsqueeze(corners, zero) flat = Reshape(score, line)
            kept = NonMaxSuppression(all, flat, most, overlap, least)
            which = Gather<axis = 1>(kept, two) boxes = Gather(corners, which)
            each = Squeeze(score, one) scores = Gather(each, which)
        }}""",
        first=random(8, 3, 4, 4) / 4,
        second=random(5, 8, 3, 3) / 4,
        centres=np.tile(centres, 2),
        signs=np.float32([-12, -12, 12, 12]),
        **{"rows": [5, -1], "parts": [4, 1], "line": [1, 1, -1], "zero": [0], "one": [1], "two": 2, "most": [20]},
        **{"overlap": np.float32([0.3]), "least": np.float32([0.3])},
    )


def in_python(artifact, runs):
    """Returns the outputs of some runs on one state, the warnings, and the driver's counts."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = texelc.load(artifact)
        state = model.new_state() if model.has_state else None
        outputs = [model.run(feeds, state) for feeds in runs]
    return outputs, [str(each.message) for each in caught], awkward.counts()


def opened_in_c(place, **options):
    """It finds its driver by itself."""
    return exported.Exported(place, device=None, driver=None, **options)


def in_c(place, runs, has_state=False):
    model = opened_in_c(place)
    state = model.new_state() if has_state else None
    return [model.run(feeds, state) for feeds in runs], [*filter(None, [model.warning()])], awkward.counts()


class DmaBuf:
    """A memfd, which the awkward drivers take for a dma-buf, with its bytes as an array."""

    def __init__(self, size, spare=4096):
        self.fd, self.size = os.memfd_create("frame"), size
        os.ftruncate(self.fd, size + spare)
        self.bytes = np.frombuffer(mmap.mmap(self.fd, size), np.uint8)

    def imported_by(self, model, as_hardware_buffer=False):
        """Returns the buffer that an exported model makes of it."""
        memory, size = ctypes.c_void_p(), ctypes.c_size_t(self.size)
        if as_hardware_buffer:
            model.call("import_hardware_buffer", ctypes.byref(ctypes.c_int(self.fd)), size, ctypes.byref(memory))
        else:
            model.call("import_dma_buf", self.fd, size, ctypes.byref(memory))
        return memory
