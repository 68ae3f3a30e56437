"""The launches and the memory of the real models. Nothing runs here."""

from dataclasses import replace

import pytest
from support.comparison import is_image, planned

from texelc.compiler.settings.targets import BUILT_IN
from texelc.runtime.build import requirements
from texelc.runtime.format import steps
from texelc.runtime.statistics import statistics

CPU = BUILT_IN["cpu"]
OVER_ARENA = replace(CPU, features=("image_from_buffer",), image_pitch_alignment=64, image_base_alignment=64)
TEXTURES = [
    ("mobilenetv2", CPU, 9.1e6),
    ("mobilenetv2", OVER_ARENA, 7.6e6),
    ("resnet50", CPU, 10.9e6),
    ("resnet50", OVER_ARENA, 9.1e6),
]


@pytest.mark.parametrize(
    ("name", "launches", "activation_bytes"), [("resnet50", 60, 7.6e6), ("mobilenetv2", 58, 6.4e6)]
)
def test_a_cnn_is_one_region_of_few_launches(name, launches, activation_bytes):
    stats = statistics(planned(name, CPU))
    assert stats["regions"] == 1
    assert stats["launches"] <= launches
    assert stats["activation_bytes"] <= activation_bytes
    assert stats["texture_bytes"] == 0


def test_minilm_takes_few_launches():
    plan = planned("minilm", CPU)
    assert len(steps.launches(plan)) <= 52
    assert [plan.kernels[launch.kernel].name for launch in plan.steps].count("attention") == 6


@pytest.mark.parametrize(("name", "target", "activation_bytes"), TEXTURES, ids=lambda value: str(value)[:11])
def test_in_textures_every_convolution_after_the_first_reads_images(layers_apart, name, target, activation_bytes):
    plan = planned(name, target, memory="texture")
    assert statistics(plan)["activation_bytes"] <= activation_bytes
    assert len(steps.launches(plan)) <= len(steps.launches(planned(name, CPU))) + 2
    assert bool(plan.images) == (target is CPU)
    convolutions = [launch for launch in plan.steps if plan.kernels[launch.kernel].name == "conv"]
    assert len(convolutions) >= 52
    for launch in convolutions[1:]:
        activation, weight = launch.arguments[:2]
        assert is_image(activation) and is_image(weight), launch.nodes


@pytest.mark.parametrize(("board", "uses_textures"), [("adreno-650", True), ("mali-g610", False)])
@pytest.mark.parametrize(
    "name", ["mobilenetv2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("resnet50", "minilm"))]
)
def test_a_plan_for_a_board_keeps_to_its_limits(name, board, uses_textures):
    plan = planned(name, BUILT_IN[board])
    assert requirements.lacking(plan, BUILT_IN[board], total_memory=1 << 30) == []
    assert (statistics(plan)["texture_bytes"] > 0) == uses_textures
