"""The package starts without what Windows lacks. This takes those things away on Linux, and is no run on Windows."""

import subprocess
import sys

SCRIPT = """
import ctypes, mmap, os, sys
import numpy as np, onnx.parser, pyopencl as cl, pyopencl.invoker, torch_mlir.ir  # These must see Linux.

class Library(ctypes.CDLL):
    def __init__(self, name, *rest, **keywords):
        if name is None:
            raise TypeError("Windows has no library that stands for the whole process")
        super().__init__(name, *rest, **keywords)

    def __getitem__(self, name):
        if self._name == cl._cl.__file__:
            raise AttributeError("pyopencl's module exports none of OpenCL's functions")
        return super().__getitem__(name)

ctypes.CDLL, sys.platform, sys.modules["fcntl"] = Library, "win32", None
del os.register_at_fork, os.chown, os.O_ACCMODE, mmap.MADV_DONTNEED

import texelc

text = '<ir_version: 10, opset_import: ["" : 21]> g (float[8] x) => (float[8] y) { y = Neg(x) }'
texelc.compile(onnx.parser.parse_model(text)).save(sys.argv[1])
model = texelc.load(sys.argv[1])
assert (model.run({"x": np.ones(8, "f")})["y"] == -1).all()
for attempt in (lambda: model.import_memory(0, 8)), texelc.provider.register:
    try:
        attempt()
    except texelc.UnsupportedError as error:
        print(error)
"""


def test_a_model_compiles_saves_and_runs_and_what_needs_linux_says_so(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "m.texelc"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "dma-buf exists only on Linux" in done.stdout and "needs a 64-bit Python on Linux" in done.stdout
