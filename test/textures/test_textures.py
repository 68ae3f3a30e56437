"""Tensors in images: ragged channels, the limits of a device, and memory that another tensor has used."""

import random
from dataclasses import replace

import pytest
from support import drivers
from support.generator.builder import Builder
from support.generator.settings import Settings
from support.generator.trial import RIGHT, Trial

import texelc
from texelc.compiler.ir.diagnostics import collecting_remarks
from texelc.compiler.settings.targets import BUILT_IN
from texelc.runtime.build import requirements
from texelc.runtime.format import steps
from texelc.runtime.format.plan import PooledImage

TEXTURES = Settings("mobile", "texture")
NO_IMAGES = replace(BUILT_IN["adreno-650"], max_image_width=0, max_image_height=0, features=())


def conv(b, x, channels, **window):
    weight = b.number(b.weight([channels, x.shape[1], 3, 3], 9 * x.shape[1]).array)
    return b.op("Conv", x, weight, pads=[1] * 4, **window)


def two_convolutions(shape):
    b = Builder(random.Random(0), 1 << 16)
    conv(b, conv(b, b.input(shape), 8), 3)
    return b.graph()


def plan_of_right(trial, device):
    outcome = trial.run(device)
    assert outcome.verdict == RIGHT, trial.describe(outcome)
    _, compiler = trial.compile(device)
    return compiler.program.plan


@pytest.mark.parametrize(("channels", "precision"), [(1, "fp32"), (3, "fp16"), (5, "fp32"), (6, "fp32")])
def test_lanes_past_the_last_channel_never_leak(each_device, channels, precision):
    """In those lanes the quotient is 0/0, and the exponential of the softmax is 1."""
    b = Builder(random.Random(0), 1 << 16)
    x = b.op("Abs", conv(b, b.input([2, 3, 5, 6]), channels))
    x = b.op("Div", x, b.op("Add", x, b.positive([channels, 1, 1])))
    x = b.op("Softmax", conv(b, x, channels), axis=1)
    b.op("ReduceSum", b.op("Log", x), b.parameter([1]))
    plan = plan_of_right(Trial(b.graph(), replace(TEXTURES, precision=precision)), each_device)
    assert plan.images and not plan.arenas


@pytest.mark.parametrize("shape", [(1, 3, 2, 150), (1, 3, 150, 2)], ids=["wide", "tall"])
def test_a_tensor_longer_than_any_image_is_folded(device, shape):
    plan = plan_of_right(Trial(two_convolutions(shape), replace(TEXTURES, largest_image=32)), device)
    (image,) = plan.images
    assert max(image.width, image.height) <= 32


def test_a_tensor_larger_than_any_image_stays_in_a_buffer(device):
    with collecting_remarks() as remarks:
        plan = plan_of_right(Trial(two_convolutions((1, 3, 30, 30)), replace(TEXTURES, largest_image=32)), device)
    assert plan.arenas and not plan.images
    assert any("exceeds the target's largest image" in remark.message for remark in remarks)


def test_a_target_without_images():
    model = two_convolutions((1, 3, 5, 5)).model()
    assert texelc.compile(model, target=BUILT_IN["adreno-650"]).stats()["texture_bytes"] > 0
    assert texelc.compile(model, target=NO_IMAGES).stats()["texture_bytes"] == 0
    with pytest.raises(texelc.OptionError, match="has no images"):
        texelc.compile(model, target=NO_IMAGES, memory="texture")


def test_a_device_without_images_refuses_a_plan_with_some(device):
    _, compiler = Trial(two_convolutions((1, 3, 5, 5)), TEXTURES).compile(device)
    assert requirements.lacking(compiler.program.plan, NO_IMAGES, 1 << 30) == ["images"]


def shrinking_chain():
    """The third result takes the place of the first, and the convolution that reads it pads its edges."""
    b = Builder(random.Random(0), 1 << 16)
    x = conv(b, conv(b, b.input([1, 3, 16, 16]), 8), 8, strides=[2, 2])
    conv(b, conv(b, x, 5, strides=[2, 2]), 3)
    return b.graph()


def test_a_small_tensor_in_a_large_dirty_image(each_device):
    plan = plan_of_right(Trial(shrinking_chain(), TEXTURES), each_device)
    large, _, small, _ = (launch.arguments[-1] for launch in plan.steps)
    assert isinstance(large, PooledImage) and small == large


def test_a_small_image_over_a_dirty_arena(each_device):
    drivers.needs(each_device, "image_from_buffer")
    plan = plan_of_right(Trial(shrinking_chain(), replace(TEXTURES, image_from_buffer=True)), each_device)
    large, _, small = (steps.arena_range(launch.arguments[-1]) for launch in plan.steps[:3])
    assert small.start in large and not plan.images


def test_a_softmax_of_one_element_writes_a_whole_texel(device):
    b = Builder(random.Random(0), 1 << 16)
    b.op("MatMul", b.op("Softmax", b.input([1, 1])), b.input([1, 7]))
    assert plan_of_right(Trial(b.graph(), TEXTURES), device).images
