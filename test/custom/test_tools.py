"""Custom ops in artifacts, in MLIR text and on the command line."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import texelc
from texelc.tools import cli, opt, translate

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "custom_layer.py")


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The example's variables, in a folder that holds its model as m.onnx."""
    monkeypatch.chdir(tmp_path)
    variables = runpy.run_path(EXAMPLE)
    onnx.save(variables["network"](), "m.onnx")
    return variables


def check_artifact(path, example):
    feeds = {"image": np.random.default_rng(0).random(example["SHAPE"], np.float32)}
    expected = texelc.compile("m.onnx", custom_ops=example["prototypes"]()).run(feeds)["clean"]
    np.testing.assert_allclose(texelc.load(path).run(feeds)["clean"], expected, atol=1e-4)


def test_the_example(example, capsys):
    example["main"]()
    assert capsys.readouterr().out.splitlines() == [
        "Python: 2 launches, 2 Python calls",
        "OpenCL: 3 launches, 0 Python calls",
        "the results agree",
    ]


def test_the_command_line_saves_them_in_an_artifact(example):
    assert cli.main(["compile", "m.onnx", "--custom-ops", EXAMPLE]) == 0
    check_artifact("m.texelc", example)


def test_they_survive_mlir_text(example):
    common = ["--weights", "w.npz", "-o"]
    assert translate.main(["--import-onnx", "m.onnx", "--custom-ops", EXAMPLE, *common, "0.mlir"]) == 0
    assert "#define" not in Path("0.mlir").read_text()
    phases = ["simplify", "fuse", "regions", "spaces", "schedule", "lifetimes", "kernels"]
    for number, phase in enumerate(phases):
        assert opt.main([f"{number}.mlir", f"--{phase}", "-o", f"{number + 1}.mlir"]) == 0
    assert translate.main(["--emit-artifact", f"{len(phases)}.mlir", *common, "m.texelc"]) == 0
    check_artifact("m.texelc", example)


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "FileNotFoundError"), ("x = 1", "defines no custom op"), ("\n1 / 0", "line 2: ZeroDivisionError")],
)
def test_a_bad_file_is_reported(example, capsys, text, message):
    if text is not None:
        Path("ops.py").write_text(text)
    assert cli.main(["run", "m.onnx", "--custom-ops", "ops.py"]) == 1
    assert message in capsys.readouterr().err
