"""What real models take. Nothing here builds a kernel."""

from dataclasses import replace

import models
import pytest
from support.memory import planned_bytes
from zoo import frame

from texelc.compiler.settings import targets

CPU = targets.resolve("cpu")
OVER_ARENA = replace(CPU, features=("image_from_buffer",), image_pitch_alignment=64, image_base_alignment=64)
PICTURE = {"input": (1, 3, 224, 224)}


@pytest.mark.parametrize(
    ("name", "target", "options", "most"),
    [
        ("mobilenetv2", CPU, {}, 1_103_872),
        ("resnet50", CPU, {}, 5_218_304),
        ("mobilenetv2", CPU, {"optimize": "size"}, 309_120),
        ("resnet50", CPU, {"optimize": "size"}, 2_236_416),
        ("mobilenetv2", CPU, {"memory": "texture"}, 9_100_000),
        ("resnet50", CPU, {"memory": "texture"}, 10_900_000),
        ("mobilenetv2", OVER_ARENA, {"memory": "texture"}, 7_600_000),
        ("resnet50", OVER_ARENA, {"memory": "texture"}, 9_100_000),
    ],
)
def test_activation_bytes(name, target, options, most):
    assert planned_bytes(models.path(name), PICTURE, target, **options) <= most


def test_resnet50_streams_its_weights_through_32_mib():
    activations = 5_218_304
    arenas = planned_bytes(models.path("resnet50"), PICTURE, CPU, weight_budget=32 << 20)
    assert activations < arenas <= activations + (32 << 20)


@pytest.mark.parametrize("memory", ["buffer", "texture"])
def test_a_4k_frame_fits_in_64_mib(memory):
    shapes = {"input": (1, 3, 2160, 3840)}
    assert 48 << 20 < planned_bytes(frame.denoiser(), shapes, CPU, memory=memory, memory_budget=64 << 20) <= 64 << 20
