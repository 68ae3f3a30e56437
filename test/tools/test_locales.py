"""Names that are not ASCII, in a process whose locale is."""

import os
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest
from support.onnx_graphs import random, single

from texelc.compiler.settings.targets import BUILT_IN
from texelc.runtime.format.files.profiles import write_profile

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}


@pytest.mark.parametrize(("command", "shown"), [("compile", rb"for Caf\xe9;"), ("run", rb"r\xe9sultat")])
def test_a_profile_a_tensor_and_a_file_of_weights_may_have_accents(tmp_path, command, shown):
    model, _ = single("MatMul", random(2, 8), random(8, 64))
    model.graph.output[0].name = model.graph.node[0].output[0] = "résultat"
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="données.bin")
    write_profile(tmp_path / "p.json", replace(BUILT_IN["cpu"], name="Café"))
    words = [sys.executable, "-m", "texelc.tools.cli", command, "m.onnx", "--target", "p.json"]
    done = subprocess.run(words, cwd=tmp_path, env=os.environ | ASCII, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert shown in done.stdout
