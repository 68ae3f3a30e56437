"""Frames from a camera: images of bytes, colour conversion, and networks that enlarge pictures within a budget."""

import logging

import numpy as np
import pytest
from support.memory import planned_bytes, run_dirty
from support.onnx_graphs import check, graph, random, reference
from zoo import upscaling

import texelc
from texelc.compiler.settings.targets import BUILT_IN
from texelc.runtime import textures
from texelc.runtime.format.plan import ImageSpec
from texelc.runtime.opencl import devices, images

BYTES = texelc.Texture("uint8")


def frame(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_images_of_bytes_are_read_and_written_in_place(each_device):
    pixels, queue = frame(1, 3, 5, 7), devices.select(each_device)
    feeds = {"x": pixels / np.float32(255)}
    model = texelc.compile(graph("d = Add(x, x)  y = Sub(d, c)", feeds, c=np.float32(100 / 255)), queue)
    x, y = (images.create(queue.context, ImageSpec(9, 6, "uint8")) for _ in range(2))
    textures.write(queue, x, feeds["x"])
    model.bind({"x": x}, {"y": y}, allow_copies=False).run().wait()
    expected = np.clip(2 * pixels.astype(int) - 100, 0, 255)
    np.testing.assert_array_equal(np.rint(255 * textures.read(queue, y, pixels.shape)), expected)


@pytest.mark.parametrize("texels", ["uint8", "float16"])
def test_the_readers_of_an_output_do_not_see_its_image_round_it(device, texels):
    feeds = {"x": random(1, 4, 6, 6) * 100}
    source = graph("y = Conv(x, w)  z = Conv(y, w)", feeds, "y z", w=random(4, 4, 1, 1))
    model, (y, z) = texelc.compile(source, device), reference(source, feeds)
    image, exact = images.create(model.queue.context, ImageSpec(6, 6, texels)), np.empty_like(z)
    model.bind(feeds, {"y": image, "z": exact}).run().wait()
    rounded = textures.read(model.queue, image, y.shape)
    np.testing.assert_allclose(rounded, y.clip(0, 1) if texels == "uint8" else y, rtol=1e-3, atol=0.51 / 255)
    np.testing.assert_allclose(exact, z, atol=1e-6 * np.abs(z).max())


def test_a_tensor_of_bytes_is_refused_a_texture():
    feeds = {"x": frame(1, 4, 2, 2)}
    with pytest.raises(texelc.Error, match="a tensor in a texture must be float32 or float16"):
        texelc.compile(graph("y = Identity(x)", feeds), layouts={"x": BYTES}).run(feeds)


def test_nv12_becomes_a_small_picture_in_one_launch(device):
    feeds, source = {"luma": frame(1, 1, 896, 1120), "chroma": frame(1, 448, 560, 2)}, upscaling.from_nv12()
    with texelc.compile(source, device) as model:
        np.testing.assert_allclose(model.run(feeds)["rgb"], reference(source, feeds)[0], atol=1e-3)
        assert (model.stats()["launches"], model.stats()["activation_bytes"]) == (1, 0)


@pytest.mark.parametrize(("network", "channels"), [(upscaling.espcn, 1), (upscaling.unet, 3)])
def test_a_1080p_frame_fits_in_32_mib(network, channels):
    shapes = {"input": (1, channels, 1080, 1920)}
    assert planned_bytes(network(), shapes, BUILT_IN["mali-g610"], memory_budget=32 << 20) <= 32 << 20


@pytest.mark.parametrize("kernel", [None, 2, 3, 4])
def test_stripes_pass_through_an_enlargement(device, kernel):
    source = upscaling.unet((4, 8), kernel) if kernel else upscaling.espcn()
    feeds = {"input": random(1, 3 if kernel else 1, 70, 12)}
    stats = run_dirty(source, feeds, reference(source, feeds), device=device, optimize="size")
    assert stats["activation_bytes"] < planned_bytes(source, {"input": feeds["input"].shape}, BUILT_IN["cpu"]) / 2


@pytest.mark.parametrize("reduction", ["GlobalAveragePool(b)", "ReduceMax(b, axes)"])
def test_a_reduction_takes_its_input_in_stripes(device, reduction):
    feeds = {"x": random(1, 2, 256, 128)}
    body = f"a = Conv<pads = [1, 1, 1, 1]>(x, w)  b = Relu(a)  y = {reduction}"
    check(graph(body, feeds, w=random(16, 2, 3, 3), axes=[2, 3]), feeds, device=device, memory_budget=256 << 10)


@pytest.mark.parametrize("target", ["cpu", "desktop-gpu", "mali-g610"])
@pytest.mark.parametrize("sides", [(256, 128), (255, 131), (97, 1000)])
def test_a_reduction_is_striped_whatever_the_target_and_the_sides(target, sides):
    body = "a = Conv<pads = [1, 1, 1, 1]>(x, w)  b = Relu(a)  y = GlobalAveragePool(b)"
    source = graph(body, {"x": random(1, 2, *sides)}, w=random(16, 2, 3, 3))
    assert texelc.compile(source, target=target, memory_budget=512 << 10).stats()["activation_bytes"] <= 512 << 10


@pytest.mark.parametrize(("budget", "warns"), [(1 << 20, True), (1 << 30, False)])
def test_a_budget_whose_launches_outweigh_the_arithmetic_gets_a_warning(caplog, budget, warns):
    with caplog.at_level(logging.WARNING, "texelc"):
        shapes = {"input": (1, 3, 1024, 512)}
        planned_bytes(upscaling.unet((4, 8)), shapes, BUILT_IN["mali-g610"], memory_budget=budget)
    assert ("more launches" in caplog.text) == warns
