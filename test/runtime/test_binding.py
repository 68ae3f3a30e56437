import functools

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from support import plans
from support.counting import counting

import texelc
from texelc.plans import catalogue
from texelc.runtime.format.files import artifact
from texelc.runtime.format.plan import ImageSpec
from texelc.runtime.format.signature import Declared, Signature
from texelc.runtime.opencl import devices, host_memory, images

SHAPE = (2, 5, 3, 4)
X = plans.sample(SHAPE)
Y = plans.expected(X)
RW = cl.mem_flags.READ_WRITE


def upload(queue, array, flags=RW):
    return cl.Buffer(queue.context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ascontiguousarray(array))


def download(queue, buffer, shape):
    array = np.empty(shape, np.float32)
    cl.enqueue_copy(queue, array, buffer)
    return array


def run_without_copies(binding):
    with counting() as calls:
        binding.run().wait()
    assert calls.only_launched()
    assert calls.launches == ["load", "store"]
    assert binding.copies == {}


def test_arrays_on_the_callers_queue(each_device):
    context = cl.Context([each_device])
    queue = cl.CommandQueue(context)
    model, _ = plans.dynamic_model(queue)
    x, y = cl.array.to_device(queue, X), cl.array.empty(queue, SHAPE, np.float32)
    binding = model.bind({"x": x}, {"y": y})
    run_without_copies(binding)
    np.testing.assert_array_equal(y.get(), Y)
    x.set(-X)
    run_without_copies(binding)
    np.testing.assert_array_equal(y.get(), plans.expected(-X))
    assert model.queue is queue


def padded(tensor, order):
    """A tensor in 1 top, 2 right, 3 bottom and 4 left of NaN, worked out without texelc."""
    stored = tensor.transpose(0, 2, 3, 1) if order == "NHWC" else tensor
    return np.pad(stored, ((0, 0), (0, 0), (1, 3), (4, 2)), constant_values=np.nan)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_padding_is_neither_read_nor_written(each_device, order):
    model, _ = plans.dynamic_model(each_device)
    queue, layout = model.queue, texelc.Padded(1, 2, 3, 4, order)
    x, y = upload(queue, padded(X, order)), upload(queue, padded(0 * Y, order))
    assert x.size == layout.nbytes(SHAPE, np.float32)
    run_without_copies(model.bind({"x": texelc.View(x, SHAPE, layout)}, {"y": texelc.View(y, layout=layout)}))
    np.testing.assert_array_equal(download(queue, y, padded(Y, order).shape), padded(Y, order))


def test_the_offset_and_strides_of_an_array(device):
    model, _ = plans.dynamic_model(device)
    frame = cl.array.to_device(model.queue, padded(X, "NHWC").copy())
    canvas = cl.array.to_device(model.queue, padded(0 * Y, "NCHW"))
    x = frame[:, :, 1:-3, 4:-2].transpose((0, 3, 1, 2))
    run_without_copies(model.bind({"x": x}, {"y": canvas[:, :, 1:-3, 4:-2]}))
    np.testing.assert_array_equal(canvas.get(), padded(Y, "NCHW"))


def test_aligned_parts_of_one_buffer_share_one_plan(each_device):
    model, requests = plans.dynamic_model(each_device)
    x = plans.sample((1, 4, 8, 8))
    ring = cl.array.to_device(model.queue, np.stack([x, x, x]))
    for slot in (0, 1):
        run_without_copies(model.bind({"x": ring[slot]}, {"y": ring[slot + 1]}))
    np.testing.assert_array_equal(ring.get()[2], plans.expected(plans.expected(x)))
    assert [request.layouts for request in requests] == [{}]


def test_a_layout_declared_at_compile_time_survives_in_the_artifact(device, tmp_path):
    model, _ = plans.dynamic_model(device, x=texelc.Padded(1, 2, 3, 4, "NHWC"), y=texelc.Padded(1, 2, 3, 4))
    model.specialise({}, shapes={"x": SHAPE})
    model.save(tmp_path / "m.texelc")
    for each in (model, texelc.load(tmp_path / "m.texelc", device)):
        x, y = upload(each.queue, padded(X, "NHWC")), upload(each.queue, padded(0 * Y, "NCHW"))
        run_without_copies(each.bind({"x": x}, {"y": y}))
        np.testing.assert_array_equal(download(each.queue, y, (2, 5, 7, 10)), padded(Y, "NCHW"))
        np.testing.assert_array_equal(each.run({"x": X})["y"], Y)
    with pytest.raises(texelc.InputError, match=r"(?s)no plan for .*x with strides \(\d+, 4, "):
        each.bind({"x": cl.array.to_device(each.queue, X)}, {"y": y})


def test_a_bare_buffer_never_takes_the_layout_of_an_earlier_binding(device, tmp_path):
    model, _ = plans.dynamic_model(device)
    x, y = upload(model.queue, np.resize(X, 1024)), upload(model.queue, 0 * Y)
    model.bind({"x": texelc.View(x, SHAPE, texelc.Padded(top=1))}, {"y": y})
    model.specialise({"x": X})
    model.save(tmp_path / "m.texelc")
    texelc.load(tmp_path / "m.texelc", model.queue).bind({"x": x}, {"y": y}).run()
    np.testing.assert_array_equal(download(model.queue, y, SHAPE), Y)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_corners_of_images(each_device, dtype):
    model, _ = plans.dynamic_model(each_device)
    queue = model.queue
    x, y = (images.create(queue.context, ImageSpec(9, 20, dtype)) for _ in "xy")
    images.write(queue, x, X)
    run_without_copies(model.bind({"x": texelc.View(x, SHAPE)}, {"y": y}))
    np.testing.assert_array_equal(images.read(queue, y, SHAPE), Y)
    np.testing.assert_array_equal(model.run({"x": -X})["y"], plans.expected(-X))


def test_run_does_not_borrow_the_plan_of_a_broadcast_input(device):
    model, _ = plans.dynamic_model(device)
    one_image = texelc.View(upload(model.queue, X[0]), SHAPE, texelc.Strided((0, *X.strides[1:])))
    y = cl.array.empty(model.queue, SHAPE, np.float32)
    model.bind({"x": one_image}, {"y": y}).run()
    np.testing.assert_array_equal(y.get(), Y[[0, 0]])
    np.testing.assert_array_equal(model.run({"x": X})["y"], Y)


def test_models_chain_through_events_without_blocking(each_device):
    first, second = (plans.dynamic_model(each_device)[0] for _ in range(2))
    x, between, y = (texelc.View(upload(first.queue, X), SHAPE) for _ in range(3))
    bindings = first.bind({"x": x}, {"y": between}), second.bind({"x": between}, {"y": y})
    gate = cl.UserEvent(first.queue.context)
    done = bindings[1].run(wait_for=[bindings[0].run(wait_for=[gate])])
    status = done.command_execution_status
    gate.set_status(cl.command_execution_status.COMPLETE)
    done.wait()
    assert status != cl.command_execution_status.COMPLETE
    np.testing.assert_array_equal(download(second.queue, y.memory, SHAPE), plans.expected(Y))


def test_a_binding_outlives_eviction_and_a_growing_arena(device, monkeypatch):
    monkeypatch.setattr(catalogue, "CAPACITY", 1)
    model, _ = plans.dynamic_model(device)
    y = cl.array.empty(model.queue, SHAPE, np.float32)
    binding = model.bind({"x": cl.array.to_device(model.queue, X)}, {"y": y})
    model.run({"x": plans.sample((4, 8, 64, 64))})
    run_without_copies(binding)
    np.testing.assert_array_equal(y.get(), Y)
    model.close()
    with pytest.raises(texelc.InputError, match="closed"):
        binding.run()


def buffer(context, size=X.nbytes, flags=RW):
    return cl.Buffer(context, flags, size)


def view(context, layout, size=4096):
    return texelc.View(buffer(context, size), SHAPE, layout)


def image(context, width, height, order=cl.channel_order.RGBA):
    return cl.create_image(context, RW, cl.ImageFormat(order, cl.channel_type.FLOAT), shape=(width, height))


def overlapping_sub_buffers(context):
    whole = buffer(context, 4096)
    return whole.get_sub_region(1024, 2048), whole.get_sub_region(0, 2048)


def overlapping_in_host_memory(context):
    array = host_memory.empty(cl.CommandQueue(context), SHAPE, "float32")
    return cl.Buffer(context, RW | cl.mem_flags.USE_HOST_PTR, hostbuf=array), array


@functools.cache
def other_context(device):
    return cl.Context([device])


def with_offset(pair):
    return pair[0], texelc.View(pair[1], layout=texelc.Strided(X.strides, 548))


REFUSALS = {
    "too small: it has 479 bytes, and needs 480": lambda c: (buffer(c, 479), buffer(c)),
    'output "y" is too small': lambda c: (buffer(c), buffer(c, 479)),
    "it has 636 bytes, and needs 640": lambda c: (view(c, texelc.Padded(bottom=1), 636), buffer(c)),
    "it has 4096 bytes, and needs 4576": lambda c: (view(c, texelc.Strided(X.strides, 4096)), buffer(c)),
    "misaligned": lambda c: (view(c, texelc.Strided(X.strides, 2)), buffer(c)),
    "multiples of 4 bytes": lambda c: (buffer(c), view(c, texelc.Strided((300, 60, 18, 4)))),
    "at least 0": lambda c: (view(c, texelc.Strided((240, 48, 16, -4), 12)), buffer(c)),
    "has 4 axes": lambda c: (view(c, texelc.Strided((4,))), buffer(c)),
    "another OpenCL context": lambda c: (buffer(other_context(c.devices[0])), buffer(c)),
    "read-only memory": lambda c: (buffer(c), buffer(c, flags=cl.mem_flags.READ_ONLY)),
    "write-only memory": lambda c: (buffer(c, flags=cl.mem_flags.WRITE_ONLY), buffer(c)),
    'output "y" overlaps input "x"': lambda c: 2 * (buffer(c),),
    "overlaps input": lambda c: with_offset(overlapping_sub_buffers(c)),
    "overlaps": overlapping_in_host_memory,
    'elements of output "y" overlap': lambda c: (buffer(c), view(c, texelc.Strided((240, 48, 12, 4)))),
    "4×11 texels, .* needs 4×12": lambda c: (image(c, 4, 11), buffer(c)),
    "2D RGBA image": lambda c: (image(c, 4, 12, cl.channel_order.R), buffer(c)),
    "is a buffer, but": lambda c: (view(c, texelc.Texture()), buffer(c)),
    r"must have the shape \[2, 5, 3, 4\], not \[120\]": lambda c: (buffer(c), np.empty(120, np.float32)),
    "must be float32, not int32": lambda c: (X.astype(np.int32), buffer(c)),
    "not contiguous": lambda c: (X[..., ::-1], buffer(c)),
    "read-only array": lambda c: (buffer(c), np.frombuffer(bytes(480), np.float32).reshape(SHAPE)),
    "not list": lambda c: (X.tolist(), buffer(c)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_unsafe_memory_is_refused_before_anything_is_enqueued(device, message):
    model, _ = plans.dynamic_model(device)
    model.specialise({"x": X})
    x, y = REFUSALS[message](model.queue.context)
    with counting() as calls, pytest.raises(texelc.InputError, match=message):
        model.bind({"x": x}, {"y": y})
    assert calls.nothing_enqueued() and calls.only_launched()


def test_bare_memory_needs_a_shape_where_the_model_leaves_it_open(device):
    model, _ = plans.dynamic_model(device)
    with pytest.raises(texelc.InputError, match=r"bind texelc\.View"):
        model.bind({"x": buffer(model.queue.context)}, {})


def test_an_output_that_the_model_leaves_untyped(device, tmp_path):
    signature = Signature(plans.SIGNATURE.inputs, (Declared("y", "", None),))
    artifact.write(tmp_path / "m.texelc", signature, [plans.scale_and_shift(SHAPE)])
    model = texelc.load(tmp_path / "m.texelc", device)
    y = model.host_array("y")
    model.bind({"x": X}, {"y": y}).run().wait()
    np.testing.assert_array_equal(y, Y, strict=True)
    with pytest.raises(texelc.InputError, match='"y" must be float32, not int32'):
        model.bind({"x": X}, {"y": y.view(np.int32)})


def test_wait_for_is_checked(device):
    model, _ = plans.dynamic_model(device)
    binding, other = model.bind({"x": X}, {}), other_context(device)
    for events, message in ([1], "not int"), ([cl.UserEvent(other)], "another OpenCL context"):
        with pytest.raises(texelc.InputError, match=message):
            binding.run(events)


def test_host_arrays_are_used_in_place(each_device):
    model, _ = plans.dynamic_model(each_device)
    x, y = model.host_array("x", SHAPE), model.host_array("y", SHAPE)
    with counting() as calls:
        binding = model.bind({"x": x}, {"y": y}, allow_copies=False)
        for frame in (X, -X):
            x[...] = frame
            binding.run().wait()
            np.testing.assert_array_equal(y, plans.expected(frame))
    assert binding.copies == {}
    assert "enqueue_copy" not in calls.transfers
    assert model.host_array("y").shape == SHAPE


def test_a_copy_is_explained_and_can_be_forbidden(device):
    model, _ = plans.dynamic_model(device)
    x, y = (model.host_array(name, (X.size + 1,))[1:].reshape(SHAPE) for name in "xy")
    reason = "not aligned" if devices.shares_host_memory(device) else "does not share"
    with pytest.raises(texelc.InputError, match=f'would copy "x": .*{reason}'):
        model.bind({"x": x}, {"y": y}, allow_copies=False)
    binding = model.bind({"x": x}, {"y": y})
    assert list(binding.copies) == ["x", "y"] and reason in binding.copies["y"]
    x[...] = X
    gate = cl.UserEvent(model.queue.context)
    done = binding.run([gate])
    gate.set_status(cl.command_execution_status.COMPLETE)
    done.wait()
    np.testing.assert_array_equal(y, Y)


def test_a_device_with_its_own_memory_gets_pinned_arrays(each_device, monkeypatch):
    monkeypatch.setattr(devices, "shares_host_memory", lambda device: False)
    model, _ = plans.dynamic_model(each_device)
    with counting() as calls:
        x, y = model.host_array("x", SHAPE), model.host_array("y", SHAPE)
    assert calls.transfers == 2 * ["enqueue_map_buffer"]
    x[...] = X
    with model.bind({"x": x}, {"y": y}) as binding:
        binding.run()
        assert "does not share" in binding.copies["x"]
    model.close()
    np.testing.assert_array_equal(y, Y)
