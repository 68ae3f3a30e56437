"""Small models for a board, and the jobs that run them in a process that has one of the `awkward` drivers."""

import ctypes
import functools
import mmap
import os
import warnings

import numpy as np

import texelc
from support import awkward, exported
from support.networks import Network
from support.onnx_graphs import parsed, random
from texelc.runtime.opencl import description, devices


def cnn():
    """Returns a stem, two inverted residual blocks and a classifier, with its feeds."""
    net = Network((1, 3, 48, 48))
    x = net.node("Relu", [net.conv("x", 16)])
    for _ in range(2):
        wide = net.node("Relu", [net.conv(x, 64, 1)])
        x = net.add(x, net.conv(net.node("Relu", [net.conv(wide, group=64)]), 16, 1))
    pooled = net.node("GlobalAveragePool", [net.conv(net.pool(x), 32)], (1, 32, 1, 1))
    return net.model(net.conv(pooled, 10, 1)), net.feeds


def chain(layers=5):
    """Returns so many small products, each with a softmax. The number of rows is open."""
    nodes = " ".join(f"a{n} = MatMul(x{n}, w) x{n + 1} = Softmax(a{n})" for n in range(layers))
    return parsed(f"g (float[n, 16] x0) => (float[n, 16] x{layers}) {{ {nodes} }}", w=4 * random(16, 16))


def detector(side=64, most=20, is_padded=False):
    """Returns a model that gives a box for each cell of 8 by 8 pixels, and keeps those that survive suppression.

    If it `is_padded`, its outputs always have the `most` rows, as those of ultralytics do.
    """
    padding = """count = Shape<end = 1>(kept) rest = Sub(most, count) pads = Concat<axis = 0>(zero, rest)
        long = Pad(found, pads, , zero) boxes = Reshape(long, table)
        more = Pad(theirs, pads, , zero) scores = Reshape(more, most)"""
    ending, rows = (padding, most) if is_padded else ("boxes = Identity(found) scores = Identity(theirs)", "n")
    cells = side // 8
    centres = (np.indices((cells, cells), np.float32).reshape(2, -1)[::-1].T + 0.5) * 8
    return parsed(
        f"""g (float[1, 3, {side}, {side}] images) => (float[{rows}, 4] boxes, float[{rows}] scores) {{
            a = Conv<strides = [4, 4]>(images, first) b = Relu(a)
            c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(b, second) d = Sigmoid(c)
            e = Reshape(d, rows) f = Transpose(e) sides, score = Split<axis = 1>(f, parts)
            reach = Mul(sides, signs) corners = Add(reach, centres)
            all = Unsqueeze(corners, zero) flat = Reshape(score, line)
            kept = NonMaxSuppression(all, flat, most, overlap, least)
            which = Gather<axis = 1>(kept, two) found = Gather(corners, which)
            each = Squeeze(score, one) theirs = Gather(each, which) {ending}
        }}""",
        table=[most, 4],
        first=random(8, 3, 4, 4) / 4,
        second=random(5, 8, 3, 3) / 4,
        centres=np.tile(centres, 2),
        signs=np.float32([-12, -12, 12, 12]),
        **{"rows": [5, -1], "parts": [4, 1], "line": [1, 1, -1], "zero": [0], "one": [1], "two": 2, "most": [most]},
        **{"overlap": np.float32([0.3]), "least": np.float32([0.3])},
    )


def in_python(artifact, runs):
    """Returns the outputs of some runs on one state, the warnings, and the driver's counts."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = texelc.load(artifact)
        state = model.new_state() if model.has_state else None
        outputs = [model.run(feeds, state) for feeds in runs]
    return outputs, [str(each.message) for each in caught], awkward.counts()


def described():
    return description.describe(devices.select(None).device)


def opened_in_c(place, **options):
    """It finds its driver by itself."""
    return exported.Exported(place, device=None, driver=None, **options)


def in_c(place, runs, has_state=False):
    model = opened_in_c(place)
    state = model.new_state() if has_state else None
    return [model.run(feeds, state) for feeds in runs], [*filter(None, [model.warning()])], awkward.counts()


def counted(work):
    """Returns what the driver counts while some work is done."""
    before = awkward.counts()
    work()
    return awkward.counts(before)


def warm_runs_in_c(place, runs, options):
    """Returns the first output of each run, and its counts. Each is one call of `run`, on host memory."""
    model, results = opened_in_c(place, **options), []
    for feeds in runs:
        (x,), tensor = model.set_shapes(feeds), model.describe("output", 0)
        y = np.empty(tensor.shape[: tensor.rank], tensor.type.decode())
        spans = (ctypes.byref(exported.Span(each.ctypes.data, each.nbytes)) for each in (x, y))
        results.append((y, counted(functools.partial(model.call, "run", None, *spans))))
    return results


def warm_runs_in_python(artifact, runs):
    model, outputs = texelc.load(artifact), []
    counts = [counted(lambda feeds=feeds: outputs.extend(model.run(feeds).values())) for feeds in runs]
    return list(zip(outputs, counts, strict=True))


def through_dma_bufs_in_c(place, frames, output_bytes, as_hardware_buffer=False):
    """Feeds each frame from one of a ring of two buffers. Returns each run's outputs, and its counts.

    With `output_bytes`, the first output goes to imported memory too.
    """
    model, ring = opened_in_c(place), [DmaBuf(frames[0].nbytes) for _ in range(2)]
    memories, results = [each.imported_by(model, as_hardware_buffer) for each in ring], []
    if output_bytes:
        model.call("bind_output", 0, (output := DmaBuf(output_bytes)).imported_by(model, as_hardware_buffer))
    for number, frame in enumerate(frames):
        ring[number % 2].bytes[:] = frame.reshape(-1).view(np.uint8)
        model.call("bind_input", 0, memories[number % 2])
        counts = counted(lambda: model.call("run", None, None, None))
        results.append((output.bytes.copy() if output_bytes else model.outputs(), counts))
    for each in memories:
        model.library.m_release_memory(model.handle, each)
    return results


def through_dma_bufs_in_python(artifact, frames, output_bytes):
    """Every output goes to imported memory. Returns their bytes after each run, and its counts."""
    model, results = texelc.load(artifact), []
    memories = [DmaBuf(size) for size in (frames[0].nbytes, *output_bytes)]
    frame, *outputs = (model.import_memory(each.fd, each.size) for each in memories)
    bound = {each.name: memory for each, memory in zip(model.outputs, outputs, strict=True)}
    binding = model.bind({model.inputs[0].name: frame}, bound, allow_copies=False)
    for each in frames:
        memories[0].bytes[:] = each.reshape(-1).view(np.uint8)
        counts = counted(lambda: binding.run().wait())
        results.append(([memory.bytes.copy() for memory in memories[1:]], counts))
    return results


def on_host_arrays(source, feeds, custom_ops=()):
    """Returns the outputs, the copies that a binding owns up to, the bytes that the driver copies, and any refusal."""
    model = texelc.compile(source, custom_ops=custom_ops)
    shapes = {name: each.shape for name, each in (feeds | model.run(feeds)).items()}
    inputs, outputs = (
        {each.name: model.host_array(each.name, shapes[each.name]) for each in side}
        for side in (model.inputs, model.outputs)
    )
    binding = model.bind(inputs, outputs)
    for name, array in inputs.items():
        array[...] = feeds[name]
    copied = counted(lambda: binding.run().wait())["copied_bytes"]
    try:
        model.bind(inputs, outputs, allow_copies=False)
    except texelc.InputError as error:
        return outputs, dict(binding.copies), copied, str(error)
    return outputs, dict(binding.copies), copied, None


def at_an_offset(source, x, offset):
    """Returns the output for an input that starts some way into a dma-buf."""
    model, memory, y = texelc.compile(source), DmaBuf(offset + x.nbytes), np.empty_like(x)
    memory.bytes[offset:] = x.reshape(-1).view(np.uint8)
    view = texelc.View(model.import_memory(memory.fd, memory.size), x.shape, texelc.Strided(x.strides, offset))
    model.bind({model.inputs[0].name: view}, {model.outputs[0].name: y}).run().wait()
    return y


def refusal_of_import(spare):
    memory, model = DmaBuf(4096, spare), texelc.compile(chain())
    try:
        model.import_memory(memory.fd, memory.size)
    except texelc.Error as error:
        return error
    return None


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
