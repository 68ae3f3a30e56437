"""An export replaces only what an export wrote, and either all of its files or none."""

import errno
import os
import subprocess

import pytest
from support.onnx_graphs import random, single

import texelc
from texelc.tools.cli import main

FIRST_RELEASE = {
    "net.h": "/* The model net, exported by texelc. It needs libc alone, and opens the OpenCL driver at run time.\n",
    "net.c": "/* The model net, exported by texelc. Export it again instead of editing this. */\n",
    "net.weights": "\1" * 128 + "\0" * 128,
    "CMakeLists.txt": """\
# Use it with add_subdirectory, and link the target net.
cmake_minimum_required(VERSION 3.10)
project(net C)

add_library(net STATIC net.c)
set_target_properties(net PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
target_include_directories(net PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(net PUBLIC ${CMAKE_DL_LIBS})
""",
}
"""This is what texelc 0.1 wrote, with the code and the weights cut short."""


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.texelc"
    texelc.compile(single("MatMul", random(2, 8), random(8, 8))[0], target="cpu").save(path)
    return path


def export(artifact, folder, name="net"):
    return main(["export", str(artifact), "--name", name, "-o", str(folder)])


def fill(folder, texts):
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["net.h", "net.c", "net.weights"])
@pytest.mark.parametrize("others", [{}, FIRST_RELEASE], ids=["alone", "among exported files"])
def test_a_users_file_of_the_models_name_stops_the_export(artifact, tmp_path, capsys, name, others):
    fill(tmp_path, others | {name: "int mine;\n" * 20})
    before = contents(tmp_path)
    assert export(artifact, tmp_path) == 1
    assert f'{name}" exists, and is not from an earlier export' in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("text", ["project(mine)\n", FIRST_RELEASE["CMakeLists.txt"] + "add_executable(app app.c)\n"])
def test_a_users_project_stays_beside_the_model(artifact, tmp_path, capsys, text):
    fill(tmp_path, {"CMakeLists.txt": text})
    assert export(artifact, tmp_path) == 0
    assert "CMakeLists.txt is your own" in capsys.readouterr().err
    assert (tmp_path / "CMakeLists.txt").read_text() == text and len(contents(tmp_path)) == 4


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_an_earlier_export_is_replaced(artifact, tmp_path, line_end):
    fill(tmp_path, {name: text.replace("\n", line_end) for name, text in FIRST_RELEASE.items()})
    for folder in tmp_path, tmp_path, tmp_path / "fresh":
        assert export(artifact, folder) == 0
    assert all((tmp_path / name).read_bytes() == data for name, data in contents(tmp_path / "fresh").items())


def test_one_project_builds_all_the_models_in_its_folder(artifact, tmp_path):
    for name in "net", "gone", "head":
        assert export(artifact, tmp_path, name) == 0
    for path in tmp_path.glob("gone.*"):
        path.unlink()
    assert export(artifact, tmp_path) == 0
    subprocess.run(["cmake", "-S", tmp_path, "-B", tmp_path / "build"], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
    assert {path.name for path in tmp_path.glob("build/*.a")} == {"libhead.a", "libnet.a"}


def test_a_disk_that_fills_up_at_the_last_file_leaves_the_earlier_export(artifact, tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append(descriptor)
        if len(synced) == len(FIRST_RELEASE):
            raise OSError(errno.ENOSPC, "No space left on device")

    fill(tmp_path, FIRST_RELEASE)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", fsync)
    assert export(artifact, tmp_path) == 1
    assert contents(tmp_path) == before
