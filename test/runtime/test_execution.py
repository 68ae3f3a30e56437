"""Plans that use each kind of memory and step."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from support import drivers, plans
from support.counting import counting

import texelc
from texelc.runtime.build import requirements
from texelc.runtime.format.plan import (
    Arena,
    ArenaImage,
    ImageSpec,
    Input,
    Kernel,
    Launch,
    Output,
    Plan,
    PooledImage,
    Port,
    Program,
    Slice,
    Upload,
    Weight,
)
from texelc.runtime.format.signature import Declared, Signature
from texelc.runtime.opencl import description
from texelc.runtime.plan_set import PlanSet

_AT = "int2 at = (int2)(get_global_id(0), get_global_id(1)); int i = at.y * get_global_size(0) + at.x;"
TO_IMAGE = Kernel(
    "to_image",
    "kernel void to_image(global const float4 *x, read_only image2d_t k, write_only image2d_t t) {"
    f"{_AT} write_imagef(t, at, x[i] + read_imagef(k, (int2)(0, 0))); }}",
)
FROM_IMAGE = Kernel(
    "from_image",
    f"kernel void from_image(read_only image2d_t t, global float4 *y) {{ {_AT} y[i] = read_imagef(t, at); }}",
)
HORNER = Kernel(
    "horner",
    "kernel void horner(global const float *x, global const float *k, global float *y) {"
    "int i = get_global_id(0); y[i] = 2 * x[i] + k[i]; }",
)
BIAS = np.array([1, 2, 3, 4], np.float16)


def through_image(height, width, image, **memory):
    shape = (height, width, 4)
    bias = Weight("bias", 8, ImageSpec(1, 1, "float16"))
    steps = (
        Launch(0, (Input(0), bias, image), (width, height), None),
        Launch(1, (image, Output(0)), (width, height), None),
    )
    ports = (Port("x", "float32", shape),), (Port("y", "float32", shape),)
    return Program(Plan(*ports, (TO_IMAGE, FROM_IMAGE), steps, **memory), {"bias": lambda: BIAS})


def pooled(height, width, dtype="float32"):
    return through_image(height, width, PooledImage(0), images=(ImageSpec(width, height, dtype),))


def check(model, height, width):
    x = plans.sample((height, width, 4))
    np.testing.assert_array_equal(model.run({"x": x})["y"], x + BIAS)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_pooled_images(each_device, dtype):
    model = plans.fixed_model(each_device, pooled(3, 5, dtype))
    with counting() as calls:
        check(model, 3, 5)
    assert model.stats()["texture_bytes"] == sum(each.size for each in calls.allocations if each.image)


@pytest.mark.parametrize(("budget", "texels"), [(None, [16, 64]), (16 * 16, [16, 16, 16])])
def test_specialisations_share_images_within_the_budget(device, budget, texels):
    signature = Signature((Declared("x", "float32", None),), (Declared("y", "float32", None),))
    model = texelc.Model(PlanSet(signature, [pooled(2, 8), pooled(8, 2)]), device, budget)
    with counting() as calls:
        for size in ((2, 8), (8, 2), (2, 8)):
            check(model, *size)
    assert [each.size // 16 for each in calls.allocations if each.image and not each.constant] == texels


OVER_ARENA = through_image(3, 5, ArenaImage(0, 2048, 1024, ImageSpec(5, 3, "float32")), arenas=(Arena(5120),))


def test_an_image_over_the_arena_takes_no_memory_of_its_own(each_device):
    drivers.needs(each_device, "image_from_buffer")
    model = plans.fixed_model(each_device, OVER_ARENA)
    with counting() as calls:
        check(model, 3, 5)
    assert calls.allocated(constant=False) == 5120 + 2 * 240
    assert model.stats()["texture_bytes"] == 3 * 1024 + 8


def streaming(layers, count):
    """Each layer's weight passes through one of two slots, and is uploaded a layer ahead."""
    size = 4 * count
    weights = [Weight(str(layer), size) for layer in range(layers)]
    slots = [Slice(1, layer % 2 * size, size) for layer in range(layers)]
    values = [Input(0), *(Slice(0, layer % 2 * size, size) for layer in range(layers - 1)), Output(0)]
    steps = [Upload(weights[0], slots[0])]
    for layer in range(layers):
        if layer + 1 < layers:
            steps.append(Upload(weights[layer + 1], slots[layer + 1]))
        steps.append(Launch(0, (values[layer], slots[layer], values[layer + 1]), (count,), None, awaits=(layer,)))
    ports = (Port("x", "float32", (count,)),), (Port("y", "float32", (count,)),)
    plan = Plan(*ports, (HORNER,), tuple(steps), (Arena(2 * size), Arena(2 * size, holds_weights=True)))
    return Program(plan, {str(layer): lambda layer=layer: plans.sample(count, layer) for layer in range(layers)})


def test_streamed_weights_stay_on_the_host(each_device):
    layers, count = 7, 1 << 16
    model = plans.fixed_model(each_device, streaming(layers, count))
    x = expected = plans.sample(count, 99)
    for layer in range(layers):
        expected = 2 * expected + plans.sample(count, layer)
    with counting() as calls:
        for _ in range(5):
            np.testing.assert_array_equal(model.run({"x": x})["y"], expected)
    stats = model.stats()
    assert stats["weight_bytes"] == stats["activation_bytes"] == 2 * x.nbytes
    assert sum(each.size for each in calls.allocations) == 6 * x.nbytes
    assert len(model.profile({"x": x})[0]) == layers

    source = cl.array.to_device(model.queue, x)
    result = cl.array.empty_like(source)
    gate = cl.UserEvent(model.queue.context)
    binding = model.bind({"x": source}, {"y": result})
    binding.run([gate])
    binding.run()
    gate.set_status(cl.command_execution_status.COMPLETE)
    np.testing.assert_array_equal(result.get(), expected)


def test_a_plan_without_steps(device):
    plan = Plan((Port("x", "float32", (3,)),), (Port("y", "int64", (0, 2)),), (), ())
    model = plans.fixed_model(device, Program(plan, {}))
    result = model.run({"x": [1, 2, 3]})["y"]
    assert (result.shape, result.dtype) == ((0, 2), np.int64)
    assert model.profile({"x": [1, 2, 3]}) == [[]]
    model.bind({"x": np.ones(3, np.float32)}, {}).run().wait()


def test_everything_that_a_device_lacks_is_named(device):
    plan = OVER_ARENA.plan
    steps = (replace(plan.steps[0], global_size=(32, 32), local_size=(32, 32)), plan.steps[1])
    plan = replace(plan, steps=steps, features=("fp64", "ptx_mma"), local_memory=4096)
    able = replace(
        description.describe(device),
        features=("fp64", "image_from_buffer", "ptx_mma"),
        max_work_group=1024,
        image_pitch_alignment=64,
        image_base_alignment=64,
    )
    assert requirements.lacking(plan, able, 1 << 20) == []
    assert "of memory (it has 1 KiB)" in requirements.lacking(plan, able, 1024)[0]
    assert requirements.lacking(plan, replace(able, max_image_width=0), 1 << 20) == ["images"]
    feeble = replace(
        able,
        features=("fp64",),
        max_work_group=256,
        local_memory=1024,
        alignment=4096,
        max_image_width=4,
        image_pitch_alignment=128,
        image_base_alignment=256,
        max_allocation=4096,
    )
    starts = [
        'the feature "image_from_buffer"',
        'the feature "ptx_mma"',
        "work-groups of 1024",
        "4096 bytes of local",
    ]
    starts += ["sub-buffers", "images of 5×3", "image rows", "images that start", "5 KiB in one allocation"]
    for need, start in zip(requirements.lacking(plan, feeble, 1 << 20), starts, strict=True):
        assert need.startswith(start)


def test_a_plan_that_cannot_fit_is_refused_before_allocating(device):
    program = plans.scale_and_shift((1, 1, 1, 1))
    model = plans.fixed_model(device, replace(program, plan=replace(program.plan, arenas=(Arena(1 << 45),))))
    with counting() as calls, pytest.raises(texelc.DeviceError, match=r"32 TiB in one.*memory_budget"):
        model.run({"x": [[[[1]]]]})
    assert calls.allocations == []
