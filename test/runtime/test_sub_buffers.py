import random
import threading
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pyopencl.array
from support import plans

from texelc.runtime.opencl import description, devices
from texelc.runtime.opencl.sub_buffers import SubBuffers


def test_none_is_released_before_a_newer_one_of_its_allocation(device, monkeypatch):
    queue, released = devices.select(device), []
    target = replace(description.describe(device), features=("arena_offsets",))
    whole, other = (cl.Buffer(queue.context, 0, 8192) for _ in range(2))
    owners = [SubBuffers(queue, target) for _ in range(3)]
    for owner, allocation, size in (0, whole, 600), (1, whole, 700), (0, whole, 800), (2, other, 900):
        owners[owner].create(allocation, 1024, size)
    release = cl.MemoryObject.release
    monkeypatch.setattr(cl.MemoryObject, "release", lambda buffer: (released.append(buffer.size), release(buffer)))
    owners[0].release()
    assert released == [800]
    owners[1].release()
    assert released == [800, 700, 600]
    owners[2].release()
    assert released[3:] == [900]


def test_an_owner_that_dies_does_not_block_and_releases_once_its_queue_is_done(device, monkeypatch):
    queue, released = devices.select(device), threading.Event()
    owner = SubBuffers(queue, replace(description.describe(device), features=("arena_offsets",)))
    whole, gate = cl.Buffer(queue.context, 0, 8192), cl.UserEvent(queue.context)
    owner.create(whole, 1024, 600)
    release = cl.MemoryObject.release
    monkeypatch.setattr(cl.MemoryObject, "release", lambda buffer: (release(buffer), released.set()))
    cl.enqueue_barrier(queue, wait_for=[gate])
    del owner
    assert not released.wait(0.1)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert released.wait(60)


def test_bindings_of_overlapping_windows_close_in_any_order(device):
    model, shape = plans.dynamic_model(device)[0], (1, 2, 16, 16)
    data = plans.sample((2048,))
    frames, output = cl.array.to_device(model.queue, data), cl.array.empty(model.queue, shape, np.float32)
    bindings = []
    for start in range(128, 1536, 256):
        bindings.append(model.bind({"x": frames[start : start + 512].reshape(shape)}, {"y": output}))
        bindings[-1].run().wait()
        np.testing.assert_array_equal(output.get(), plans.expected(data[start : start + 512].reshape(shape)))
    for binding in random.Random(0).sample(bindings, len(bindings)):
        binding.close()
