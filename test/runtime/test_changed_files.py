"""A file of weights that changes under an open model gives the old result or an error, and never another result."""

import os

import numpy as np
import onnx
import pytest
from support.onnx_graphs import graph, random, reference

import texelc
from texelc.runtime.common import mapped
from texelc.runtime.model import contents_of

FEEDS = {"i": np.int64([5])}
BODY = """a = Gather(u, i)  p = Softmax(a)  b = Gather(v, i)  c = Add(p, b)
          q = Softmax(c)  d = Gather(w, i)  y = Add(q, d)"""
TABLES = {name: random(64, 256, seed=seed) for seed, name in enumerate("uvw")}
(EXPECTED,) = reference(graph(BODY, FEEDS, **TABLES), FEEDS)


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """The file of the weights, beside "m.onnx". It is mapped, small as it is."""
    monkeypatch.setattr(mapped, "LEAST_BYTES", 1)
    onnx.save(graph(BODY, FEEDS, **TABLES), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    return tmp_path / "w.bin"


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def truncate(path):
    os.truncate(path, 0)


def overwrite_at_the_old_time(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock of a file system is coarse.
        overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def move_and_overwrite(path):
    overwrite(path.rename(path.with_name("moved")))


def replace(path):
    (new := path.with_name("new")).write_bytes(bytes(path.stat().st_size))
    new.replace(path)


def assert_right(model):
    np.testing.assert_allclose(model.run(FEEDS)["y"], EXPECTED, atol=1e-5)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_streamed_weights_do_not_follow_their_file(device, weights, change):
    with texelc.compile(weights.with_name("m.onnx"), device, weight_budget=150_000) as model:
        assert_right(model)
        change(weights)
        assert_right(model)


@pytest.mark.parametrize("change", [overwrite, truncate, overwrite_at_the_old_time, move_and_overwrite])
def test_weights_that_change_before_they_are_read_are_refused(device, weights, change):
    with texelc.compile(weights.with_name("m.onnx"), device, shapes=[]) as model:
        change(weights)
        with pytest.raises(texelc.ModelError, match=r"w\.bin has changed since the model was opened"):
            model.run(FEEDS)


def test_a_weight_that_changes_while_it_is_read_is_refused(device, weights, monkeypatch):
    with texelc.compile(weights.with_name("m.onnx"), device) as model:
        read = next(iter(contents_of(model).programs[0].weights.values()))
        monkeypatch.setattr(mapped.MappedFile, "release", lambda file: overwrite(weights))
        with pytest.raises(texelc.ModelError, match="has changed"):
            read()


@pytest.mark.parametrize("change", [os.unlink, replace, lambda path: os.link(path, path.with_name("copy"))])
def test_the_names_of_a_file_may_change(device, weights, change):
    with texelc.compile(weights.with_name("m.onnx"), device, shapes=[]) as model:
        change(weights)
        assert_right(model)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_an_artifact_that_changes_serves_the_weights_already_read_and_refuses_the_rest(device, tmp_path, change):
    texelc.compile(graph(BODY, FEEDS, **TABLES), device, weight_budget=150_000).save(path := tmp_path / "m.texelc")
    with texelc.load(path, device) as used, texelc.load(path, device) as unused:
        assert_right(used)
        change(path)
        assert_right(used)
        with pytest.raises(texelc.ArtifactError, match="damaged"):
            unused.save(tmp_path / "again.texelc")
