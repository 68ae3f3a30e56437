"""The tutorial's lessons run as written: its Python, and its commands other than pip's."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from support.classifier import classifier

from texelc.tools.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
SET_UP, *LESSONS = re.split(r"^## \d\. ", PAGE.read_text(), flags=re.MULTILINE)


def follow(lesson):
    names = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", lesson, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(compile(code, PAGE, "exec"), names)
            continue
        for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
            if program == "texelc":
                assert main(arguments) == 0
            elif program != "pip":
                subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_lessons_that_need_only_an_onnx_file():
    assert len(LESSONS) == 4
    onnx.save(classifier(), "model.onnx")
    for lesson in SET_UP, LESSONS[1], LESSONS[3]:
        follow(lesson)
    assert "net.c" in os.listdir("exported")


@pytest.mark.pytorch
def test_from_pytorch_to_a_board():
    pytest.importorskip("torch")
    for lesson in LESSONS[0], LESSONS[1], LESSONS[3]:
        follow(lesson)


@pytest.mark.clients
def test_a_language_model():
    pytest.importorskip("optimum.exporters.onnx")
    follow(LESSONS[2])
