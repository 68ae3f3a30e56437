"""What a long start shows, the threads that shorten it, and the memory that it leaves behind."""

import io
import threading
import time
import zipfile

import numpy as np
import pytest
from support.onnx_graphs import graph, random, reference

import texelc
from texelc.runtime.common import mapped, progress, threads

FEEDS = {"x": random(3, 200)}
SOURCE = graph("t = MatMul(x, v)  y = MatMul(t, w)", FEEDS, v=random(200, 101), w=random(101, 300))


@pytest.mark.parametrize(("patience", "is_terminal", "shows"), [(0, True, True), (600, True, False), (0, False, False)])
def test_only_a_long_wait_on_a_terminal_shows_a_bar(device, monkeypatch, patience, is_terminal, shows):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "PATIENCE", patience)
    texelc.compile(SOURCE, device).run(FEEDS)
    text = stream.getvalue()
    assert ("texelc: compiling" in text and text.endswith("\r\x1b[K")) if shows else not text


def test_threads_keep_the_order_and_stay_within_their_room():
    begun, sizes = [], [3, 3, 9, 1, 1, 4, 2]
    results = threads.in_threads(lambda at: begun.append(at) or at, range(len(sizes)), sizes.__getitem__, room=6)
    for expected, taken in enumerate(results):
        waiting = [sizes[at] for at in begun if at >= taken]
        assert taken == expected and (sum(waiting) <= 6 or waiting == [9])
    assert len(begun) == len(sizes)


def test_threads_end_after_a_failure():
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(threads.in_threads(lambda number: 1 / number, range(100)))
    assert threading.active_count() <= before


@pytest.mark.parametrize("has_folder", [True, False])
def test_large_weights_inside_a_model_leave_the_heap(device, tmp_path, monkeypatch, has_folder):
    monkeypatch.setattr(mapped, "LEAST_BYTES", 1)
    monkeypatch.setattr(mapped, "cache_directory", lambda: tmp_path / ("" if has_folder else "m.onnx") / "cache")
    (file := tmp_path / "m.onnx").write_bytes(SOURCE.SerializeToString())
    model = texelc.compile(file, device, shapes=[])
    file.write_bytes(b"")
    weights = model._plans._compiler._source.graph.constants.values()
    assert [mapped.file_under(each) is not None for each in weights] == [has_folder] * 2
    np.testing.assert_allclose(model.run(FEEDS)["y"], reference(SOURCE, FEEDS)[0], rtol=0, atol=2e-3)


def test_the_weights_of_an_artifact_are_read_one_at_a_time(device, tmp_path, monkeypatch):
    texelc.compile(SOURCE, device).save(tmp_path / "m.texelc")
    model, reading, read = texelc.load(tmp_path / "m.texelc", device), threading.Lock(), zipfile.ZipFile.read

    def slowly(*arguments):
        assert reading.acquire(blocking=False)
        time.sleep(0.1)
        reading.release()
        return read(*arguments)

    monkeypatch.setattr(threads, "cores", lambda: 2)
    monkeypatch.setattr(zipfile.ZipFile, "read", slowly)
    np.testing.assert_allclose(model.run(FEEDS)["y"], reference(SOURCE, FEEDS)[0], rtol=0, atol=2e-3)
