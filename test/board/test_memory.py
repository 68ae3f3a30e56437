"""A camera's memory and the host's arrays reach the kernels with no copy, or texelc says that they cannot."""

import ctypes
import os
from dataclasses import replace

import numpy as np
import pytest
from support import awkward, boards, exported
from support.frames import expected_input, noise_frame
from support.onnx_graphs import graph, random, reference

import texelc

IMPORTERS = awkward.BOARDS | {"khronos": awkward.KHRONOS}
ROWS = [random(8, 16, seed=seed) for seed in range(3)]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """The folder of a small model's artifact and C, and its outputs for `ROWS`."""
    folder, source = tmp_path_factory.mktemp("chain"), boards.chain(1)
    (model := texelc.compile(source, target="mali-g52", shapes={"x0": (8, 16)})).save(folder / "m.texelc")
    return exported.build(model, folder), [reference(source, {"x0": x})[0] for x in ROWS]


@pytest.mark.parametrize(
    "driver",
    ["rk3588", "pixel", "adreno", *(pytest.param(each, marks=pytest.mark.slow) for each in ("old-mali", "khronos"))],
)
def test_dma_bufs_go_in_and_out_with_no_copy(driver, chain):
    (folder, expected), habits = chain, IMPORTERS[driver]
    ways = [
        awkward.run(habits, boards.through_dma_bufs_in_python, folder / "m.texelc", ROWS, [512]),
        awkward.run(habits, boards.through_dma_bufs_in_c, folder, ROWS, 512, in_c=True),
    ]
    if driver in ("pixel", "adreno"):
        ways.append(awkward.run(habits, boards.through_dma_bufs_in_c, folder, ROWS, 512, True, in_c=True))
    for results in ways:
        for (data, counts), wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(np.ravel(data).view("f"), wanted.ravel(), atol=1e-5)
            assert counts["copied_bytes"] == 0


@pytest.mark.parametrize("board", ["rk3588", pytest.param("adreno", marks=pytest.mark.slow)])
def test_a_1080p_frame_reaches_a_detectors_boxes(board, tmp_path):
    source, picture = boards.detector(320, 5, is_padded=True), texelc.Picture("NV12", (1080, 1920), "letterbox")
    habits, frames = awkward.BOARDS[board], [noise_frame(picture, seed) for seed in range(2)]
    model = texelc.compile(source, target=habits.target, pictures={"images": picture})
    assert model.stats()["launches"] <= texelc.compile(source, target=habits.target).stats()["launches"] + 1
    model.save(tmp_path / "m.texelc")
    python = awkward.run(habits, boards.through_dma_bufs_in_python, tmp_path / "m.texelc", frames, [80, 20])
    c = awkward.run(habits, boards.through_dma_bufs_in_c, exported.build(model, tmp_path), frames, 0, in_c=True)
    for frame, ((boxes, scores), counts), (in_c, counts_of_c) in zip(frames, python, c, strict=True):
        expected = reference(source, {"images": expected_input(frame, picture, (1080, 1920), (320, 320))[None]})
        assert expected[1].min() > 0.3
        np.testing.assert_allclose(boxes.view("f").reshape(5, 4), expected[0], atol=0.1)  # pixels
        np.testing.assert_allclose(scores.view("f"), expected[1], atol=2e-3)
        assert in_c["boxes"].tobytes() == boxes.tobytes()
        assert max(counts["copied_bytes"], counts_of_c["copied_bytes"]) < 100  # the number of boxes, and the status


@pytest.mark.parametrize(
    ("board", "is_shared"),
    [("rk3588", True), ("adreno", False), pytest.param("old-mali", False, marks=pytest.mark.slow)],
)
def test_host_arrays_are_shared_or_refused(board, is_shared):
    source, feeds = boards.chain(1), {"x0": ROWS[0]}
    outputs, copies, copied, refusal = awkward.run(awkward.BOARDS[board], boards.on_host_arrays, source, feeds)
    np.testing.assert_allclose(outputs["x1"], reference(source, feeds)[0], atol=1e-5)
    assert (set(copies), copied) == ((set(), 0) if is_shared else ({"x0", "x1"}, 1024))
    assert refusal is None if is_shared else "this driver copies the host's arrays" in refusal


@pytest.mark.slow
def test_an_array_that_the_host_maps_is_not_imported():
    """Arm's driver lets only kernels use imported pages."""
    feeds, op = {"x": ROWS[0]}, texelc.PythonOp("Flip", np.negative, domain="acme")
    source = graph("y = acme.Flip(x)", feeds)
    outputs, copies, _, refusal = awkward.run(awkward.RK3588, boards.on_host_arrays, source, feeds, [op])
    np.testing.assert_array_equal(outputs["y"], -ROWS[0])
    assert "only kernels can use it" in copies["y"] and refusal


def test_an_offset_into_imported_memory_needs_no_sub_buffer():
    y = awkward.run(awkward.RK3588, boards.at_an_offset, graph("y = Neg(x)", {"x": ROWS[0]}), ROWS[0], 256)
    np.testing.assert_array_equal(y, -ROWS[0])


@pytest.mark.slow
def test_a_driver_that_cannot_import_says_why():
    assert "needs 64 more" in str(awkward.run(awkward.ADRENO, boards.refusal_of_import, 0))
    error = awkward.run(replace(awkward.OLD_MALI, extensions="cl_khr_icd"), boards.refusal_of_import, 0)
    assert isinstance(error, texelc.UnsupportedError) and "cl_arm_import_memory" in str(error)


def test_a_cpu_maps_the_pages(each_device, tmp_path):
    model = texelc.compile(graph("y = Neg(x)", {"x": ROWS[0]}), each_device)
    memory, y = boards.DmaBuf(512), np.empty_like(ROWS[0])
    read_only = os.open(f"/proc/self/fd/{memory.fd}", os.O_RDONLY)
    binding = model.bind({"x": model.import_memory(read_only, 512)}, {"y": y})
    in_c = exported.Exported(exported.build(model, tmp_path), each_device)
    in_c.call("bind_input", 0, memory.imported_by(in_c))
    for x in ROWS:
        memory.bytes[:] = x.reshape(-1).view(np.uint8)
        binding.run().wait()
        in_c.call("run", None, None, None)
        assert (y == -x).all() and (in_c.outputs()["y"] == -x).all()
    with pytest.raises(texelc.InputError, match="read-only"):
        model.bind({"x": ROWS[0]}, {"y": model.import_memory(read_only, 512)})
    for fd, size, message in (memory.fd, 1 << 20, "has 4608 bytes"), (999, 8, "no dma-buf"), (memory.fd, 0, "of bytes"):
        with pytest.raises(texelc.InputError, match=message):
            model.import_memory(fd, size)
        with pytest.raises(exported.Failure, match=message):
            in_c.call("import_dma_buf", fd, ctypes.c_size_t(size), ctypes.byref(ctypes.c_void_p()))
    with pytest.raises(exported.Failure, match="AHardwareBuffer") as failure:
        memory.imported_by(in_c, as_hardware_buffer=True)
    assert failure.value.status == exported.UNSUPPORTED
    os.close(read_only)
