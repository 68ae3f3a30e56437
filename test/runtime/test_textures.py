import numpy as np
import pyopencl as cl
import pytest
from support import plans

import texelc
from texelc.runtime import textures
from texelc.runtime.format.plan import ImageSpec
from texelc.runtime.opencl import devices
from texelc.runtime.opencl.images import create, pack

SHAPES = [(2, 1, 3, 4), (1, 3, 2, 5), (2, 5, 3, 2), (1, 6, 1, 7), (1, 8, 2, 2), (3, 2, 6), (5,), ()]
WIDTH, HEIGHT = 9, 14


def dirty_image(queue, dtype):
    image = create(queue.context, ImageSpec(WIDTH, HEIGHT, dtype))
    cl.enqueue_copy(queue, image, np.full((HEIGHT, WIDTH, 4), np.nan, dtype), origin=(0, 0), region=(WIDTH, HEIGHT))
    return image


def test_the_conventional_flattening():
    tensor = plans.sample((2, 5, 3, 4))
    texels = pack(tensor, "float32")
    assert texels.shape == (2 * 2 * 3, 4, 4)
    for n, c, h, w in np.ndindex(tensor.shape):
        assert texels[(n * 2 + c // 4) * 3 + h, w, c % 4] == tensor[n, c, h, w]
    assert np.count_nonzero(texels) == np.count_nonzero(tensor)
    assert pack(np.arange(1, 6), "float16").tolist() == [[[1, 2, 3, 4], [5, 0, 0, 0]]]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_copy_keeps_to_the_corner(each_device, dtype):
    queue = devices.select(each_device)
    for shape in SHAPES:
        tensor = np.asarray(plans.sample(shape))
        texels = pack(tensor, dtype)
        images = [dirty_image(queue, dtype) for _ in range(3)]
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, texels.nbytes)
        textures.write(queue, images[0], tensor)
        textures.copy(queue, images[1], images[0], shape)
        textures.copy(queue, buffer, images[1], shape)
        textures.copy(queue, images[2], buffer, shape)
        np.testing.assert_array_equal(textures.read(queue, images[2], shape), tensor.astype(dtype), strict=True)

        expected = np.full((HEIGHT, WIDTH, 4), np.nan, dtype)
        expected[: texels.shape[0], : texels.shape[1]] = texels
        for image in images:
            whole = textures.read(queue, image, (HEIGHT, 4 * WIDTH))
            np.testing.assert_array_equal(whole.reshape(expected.shape), expected)


def test_a_copy_that_does_not_fit_is_refused(device):
    queue = devices.select(device)
    image, small = dirty_image(queue, "float32"), cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 16)
    with pytest.raises(texelc.InputError, match="needs 10×1"):
        textures.write(queue, image, np.zeros(40))
    with pytest.raises(texelc.InputError, match="buffer is too small"):
        textures.copy(queue, small, image, (8,))
    with pytest.raises(texelc.InputError, match="one channel type"):
        textures.copy(queue, dirty_image(queue, "float16"), image, (8,))
