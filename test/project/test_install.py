"""Installs that are not editable work outside the checkout. Building them needs the package index."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import onnx
import pytest
from support.classifier import classifier

ROOT = Path(__file__).parents[2]
SHAPE = "--shape=input=1x3x8x8"


def output_of(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment_in(folder, *requirements):
    """A virtual environment that holds just these packages. Returns the folder of its commands."""
    output_of(sys.executable, "-m", "venv", "--without-pip", folder)
    output_of(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", *requirements)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a clone, which has no files that were never committed."""
    folder = tmp_path_factory.mktemp("wheel")
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, f"git+file://{ROOT}")
    return next(folder.glob("texelc-*.whl"))


@pytest.fixture
def outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    onnx.save(classifier(), "model.onnx")
    return tmp_path


@pytest.fixture(params=["wheel", "git"])
def commands(request, wheel, outside):
    """The folder of the commands of a fresh install."""
    commands = environment_in(outside / "venv", wheel if request.param == "wheel" else f"git+file://{ROOT}")
    # The dependencies come from this environment. As a plain path it does not bring its own editable texelc.
    (next(outside.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = output_of(commands / "python", "-c", "import texelc.compiler.driver as d; print(d.__file__)")
    assert where.startswith(str(outside))
    return commands


@pytest.mark.slow
def test_the_provider(commands):
    script = """if True:
        import numpy as np, onnxruntime as ort, texelc.provider
        texelc.provider.register()
        (options := ort.SessionOptions()).add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = ort.InferenceSession("model.onnx", options, ["TexelcExecutionProvider"], enable_fallback=0)
        feeds = {"input": np.ones((1, 3, 8, 8), "float32")}
        np.testing.assert_allclose(session.run(None, feeds), ort.InferenceSession("model.onnx").run(None, feeds), 1e-4)
        """
    output_of(commands / "python", "-c", script)


@pytest.mark.pytorch
def test_pytorch_finds_the_backend(commands):
    pytest.importorskip("torch")
    script = """if True:
        import sys, torch
        layer, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.ones(2, 4)
        torch.testing.assert_close(torch.compile(layer, backend="texelc")(x), layer(x))
        print(sys.modules["texelc"].__file__)
        """
    assert output_of(commands / "python", "-c", script).startswith(str(commands.parent))


@pytest.mark.slow
def test_the_main_job(commands):
    output_of(commands / "texelc", "run", "model.onnx", SHAPE, "--check")
    module = output_of(commands / "texelc-translate", "--import-onnx", "model.onnx", SHAPE)
    assert "gpu.launch_func" in output_of(commands / "texelc-opt", "--all", input=module)


@pytest.mark.slow
def test_an_artifact_runs_with_only_numpy_and_pyopencl(wheel, outside):
    if not any(Path("/etc/OpenCL/vendors").glob("*.icd")):
        pytest.skip("the system has no OpenCL driver of its own")
    output_of(
        Path(sysconfig.get_path("scripts"), "texelc"), "compile", "model.onnx", SHAPE, "--target=cpu", "-o", "a.texelc"
    )
    commands = environment_in(outside / "venv", wheel)
    output_of(sys.executable, "-m", "pip", "--python", commands / "python", "install", "numpy", "pyopencl")
    script = (
        "import importlib.util, numpy, texelc\n"
        "assert not any(map(importlib.util.find_spec, ['onnx', 'torch_mlir']))\n"
        "print(texelc.load('a.texelc').run({'input': numpy.ones((1, 3, 8, 8), 'float32')})['output'].sum())"
    )
    bare = {name: value for name, value in os.environ.items() if name not in ("OCL_ICD_FILENAMES", "TEXELC_DEVICE")}
    assert float(output_of(commands / "python", "-c", script, env=bare)) == pytest.approx(1, abs=1e-5)
