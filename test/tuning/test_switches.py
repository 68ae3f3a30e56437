"""The tuner times a whole model with and without joined launches, and a compile follows its record."""

import pytest
from support import drivers
from support.networks import Network
from support.onnx_graphs import check

import texelc
from texelc import _switches
from texelc.compiler.passes.regions import fuse_layers


@pytest.mark.parametrize(("faster", "launches"), [("joined", 1), ("apart", 2)])
def test_the_faster_plan_is_recorded(device, tmp_path, monkeypatch, faster, launches):
    def scripted_time(model, feeds):
        model.run(feeds)
        return 100 if (model.stats()["kernels"] == 1) == (faster == "joined") else 200

    monkeypatch.setattr(fuse_layers, "MARGIN", 1e3)
    monkeypatch.setattr(_switches, "_turn", scripted_time)
    net, records = Network((1, 8, 12, 12)), tmp_path / "model.tuning"
    source, target = net.model(net.conv(net.conv("x", group=8), 16, 1)), drivers.unchained(device)
    texelc.tune(source, records, 0.1, device=device, target=target)
    assert texelc.compile(source, device, target, tuning=records).stats()["launches"] == launches
    check(source, net.feeds, device=device, target=target, tuning=records)
