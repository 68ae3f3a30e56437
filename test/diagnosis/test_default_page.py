"""A report whose name the user did not choose replaces only an earlier report."""

import onnx
from support.onnx_graphs import random, single

from texelc.tools.cli import main


def test_a_users_page_of_the_models_name_stays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(single("Relu", random(4))[0], "index.onnx")
    words, page = ["report", "index.onnx", "--target", "cpu"], tmp_path / "index.html"
    assert main(words) == main(words) == 0
    page.write_text("<p>Mine</p>")
    assert main(words) == 1 and page.read_text() == "<p>Mine</p>"
