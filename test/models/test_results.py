"""ResNet-50, MobileNetV2 and MiniLM against onnxruntime."""

import models
import pytest
from support import drivers
from support.comparison import assert_matches, model_path, shapes_of
from support.counting import counting

import texelc

NAMES = ("resnet50", "mobilenetv2", "minilm")
slow = pytest.mark.slow


@drivers.pocl_is_slow
@pytest.mark.parametrize("memory", ["buffer", pytest.param("texture", marks=slow)])
@pytest.mark.parametrize("name", NAMES)
def test_on_each_driver(each_device, name, memory):
    with texelc.compile(model_path(name), each_device, memory=memory) as model:
        assert_matches(model, model_path(name), models.feeds(name))


@slow
@pytest.mark.parametrize("name", NAMES)
def test_in_half_precision(device, name):
    with texelc.compile(model_path(name), device, precision="fp16") as model:
        assert_matches(model, model_path(name), models.feeds(name), "fp16")


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("mobilenetv2", "adreno-650"),
        pytest.param("mobilenetv2", "mali-g610", marks=slow),
        *(pytest.param(name, board, marks=slow) for name in NAMES[::2] for board in ("adreno-650", "mali-g610")),
    ],
)
def test_an_artifact_for_a_board(name, target, tmp_path, monkeypatch):
    device, feeds = drivers.find("intel"), models.feeds(name)
    with monkeypatch.context() as patch:
        patch.setattr("texelc.runtime.opencl.drivers.platforms", list)
        texelc.compile(model_path(name), target=target, shapes=shapes_of(feeds)).save(tmp_path / "board.texelc")
    with texelc.load(tmp_path / "board.texelc", device) as model:
        assert_matches(model, model_path(name), feeds)


@pytest.mark.parametrize(
    "sizes", [[(1, 9), (3, 37)], pytest.param([(1, 1), (1, 128), (8, 64), (2, 384), (5, 17)], marks=slow)], ids=str
)
def test_minilm_at_several_shapes_keeps_one_copy_of_its_weights(device, sizes):
    path = model_path("minilm")
    with texelc.compile(path, device) as model, counting() as calls:
        for batch, length in sizes:
            assert_matches(model, path, models.feeds("minilm", batch, length))
        # Only the position table, which is cut to each length, may be there more than once.
        assert calls.allocated(constant=True) <= 1.02 * model.stats()["weight_bytes"]
