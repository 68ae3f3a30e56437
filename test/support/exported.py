"""Builds an exported model as a shared library, and calls it as a C program would."""

import ctypes as c
import re
import subprocess

import numpy as np
import pyopencl as cl

from texelc.runtime.model import contents_of
from texelc.runtime.opencl import devices
from texelc.tools.export import folder

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
OK, NO_DRIVER, UNSUPPORTED, BAD_WEIGHTS, BAD_ARGUMENT, OUT_OF_RANGE, _, _, BAD_INDEX, OVERFLOW = range(10)
REPLAY_IF_FASTER, REPLAY_ALWAYS, REPLAY_NEVER = range(3)


class Options(c.Structure):
    _fields_ = [
        ("weights_path", c.c_char_p),
        ("weights", c.c_char_p),
        ("weights_size", c.c_size_t),
        *((name, c.c_char_p) for name in ("cache_folder", "driver", "device")),
        ("queue", c.c_void_p),
        ("replay", c.c_int),
        ("max_queued", c.c_int),
    ]


class Span(c.Structure):
    _fields_ = [("data", c.c_void_p), ("bytes", c.c_size_t)]


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


def loader():
    """The OpenCL library that pyopencl has loaded, so that both see the same devices."""
    with open("/proc/self/maps") as maps:
        return next(line.split()[-1] for line in maps if "libOpenCL" in line)


def build(model, place, optimise="-O0"):
    folder.write(place, "m", contents_of(model))
    command = ["cc", "-std=c99", optimise, *STRICT, "-shared", "-fPIC", place / "m.c", "-o", place / "m.so", "-ldl"]
    subprocess.run(command, check=True)
    return place


class Exported:
    def __init__(self, place, on=None, **given):
        """It runs on a queue of the device `on`, unless the options name a device."""
        self.library, self.handle = c.CDLL(str(place / "m.so")), c.c_void_p()
        self.counts = {name: int(n) for name, n in re.findall(r"#define m_(\w+) (\d+)", (place / "m.h").read_text())}
        self.queue = None if "device" in given else devices.select(on)
        given = {"weights_path": str(place / "m.weights"), "cache_folder": str(place)} | given
        given["driver"] = given["driver"] if "driver" in given else loader()
        options = Options(**{name: each.encode() if isinstance(each, str) else each for name, each in given.items()})
        options.queue, self._options = self.queue and self.queue.int_ptr, options
        self.library.m_message.restype = c.c_char_p
        self.check(self.library.m_create(c.byref(options), c.byref(self.handle)))

    def __del__(self):
        self.library.m_destroy(self.handle)

    def check(self, status):
        if status:
            raise Failure(status, self.library.m_message(self.handle).decode())

    def call(self, name, *arguments):
        self.check(getattr(self.library, f"m_{name}")(self.handle, *arguments))

    def warning(self):
        self.library.m_warning.restype = c.c_char_p
        return self.library.m_warning(self.handle).decode()

    def describe(self, side, number):
        class Tensor(c.Structure):
            _fields_ = [
                ("name", c.c_char_p),
                ("type", c.c_char_p),
                ("rank", c.c_int),
                ("shape", c.c_int64 * self.counts["MAX_RANK"]),
                *((name, c.c_size_t) for name in ("bytes", "image_width", "image_height")),
            ]

        self.call(f"describe_{side}", number, c.byref(tensor := Tensor()))
        return tensor

    def new_state(self):
        self.call("create_state", c.byref(state := c.c_void_p()))
        return state

    def copy_state(self, state):
        self.check(self.library.m_copy_state(state, c.byref(copy := c.c_void_p())))
        return copy

    def select_state(self, state, rows):
        self.check(self.library.m_select_state(state, len(rows), (c.c_int64 * len(rows))(*rows)))

    def set_shapes(self, feeds):
        """Returns the arrays in the order of the inputs."""
        arrays = [
            np.asarray(feeds[self.describe("input", n).name.decode()], order="C") for n in range(self.counts["INPUTS"])
        ]
        for number, array in enumerate(arrays):
            self.call("set_shape", number, array.ndim, (c.c_int64 * array.ndim)(*array.shape))
        return arrays

    def run(self, feeds, state=None):
        arrays = self.set_shapes(feeds)
        self.call("run", state, (Span * len(arrays))(*((x.ctypes.data, x.nbytes) for x in arrays)), None)
        return self.outputs()

    def outputs(self):
        results = {}
        for number in range(self.counts["OUTPUTS"]):
            tensor = self.describe("output", number)
            y = results[tensor.name.decode()] = np.empty(tensor.shape[: tensor.rank], tensor.type.decode())
            self.call("read_output", number, c.c_void_p(y.ctypes.data), c.c_size_t(y.nbytes))
        return results

    def enqueue(self, inputs, outputs, after):
        for side, memories in ("input", inputs), ("output", outputs):
            for number, memory in enumerate(memories):
                self.call(f"bind_{side}", number, c.c_void_p(memory.int_ptr))
        self.call("enqueue", None, 1, (c.c_void_p * 1)(after.int_ptr), c.byref(done := c.c_void_p()))
        return cl.Event.from_int_ptr(done.value, retain=False)


def assert_same_bits(actual, expected):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype), name
        assert actual[name].tobytes() == wanted.tobytes(), name
