import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.onnx_graphs import graph, random

import texelc
from texelc.runtime.format import steps
from texelc.runtime.format.files import artifact
from texelc.runtime.opencl import drivers
from texelc.tools import cli

FEEDS = {"x": random(1, 3, 48, 10)}
ODD = "\"'></code><script>alert(1)</script> */ & \n../x"


def network():
    body = """a = Conv<pads = [1, 1, 1, 1]>(x, wide)  b = Relu(a)  c = Conv(b, narrow)
        d = Conv<group = 2>(c, grouped)  y = Softmax<axis = 1>(d)"""
    return graph(body, FEEDS, wide=random(32, 3, 3, 3), narrow=random(8, 32, 1, 1), grouped=random(8, 4, 1, 1))


def page(path="m.html"):
    """The body, which is well-formed XML too."""
    return ElementTree.fromstring(re.search("<body>.*</body>", Path(path).read_text("utf-8"), re.DOTALL)[0])


def text(element):
    return " ".join(" ".join(element.itertext()).split())


def boxes(kind):
    return page().findall(f".//rect[@class='{kind}']")


def test_it_shows_each_kernel_with_its_source_and_time(layers_apart, command, tmp_path):
    command("report", network(), "--runs", "2")
    texelc.compile("m.onnx").save("m.texelc")
    (program,) = artifact.read("m.texelc").programs
    layers = page().findall(".//details[@class='layer']")
    assert [each.find(".//pre").text for each in layers] == [
        program.plan.kernels[step.kernel].source for step in steps.launches(program.plan)
    ]
    assert [name.text for name in layers[0].findall("summary//code")] == ["Conv#0", "Relu#1"]
    assert all(re.fullmatch(r"\d+\.\d{3}", each.find("summary")[2].text) for each in layers)


def test_it_says_why_each_kernel_is_in_a_region_or_not(layers_apart, command):
    command("report", network(), "--target", "cpu")
    outside, *regions = (text(each) for each in page().findall("details") if each.find("table") is not None)
    assert "Conv#3 ACL has no grouped convolution" in outside
    assert [each.partition(" kernel")[0] for each in regions] == ["Region 0: 2", "Region 1: 1"]
    assert "Softmax#4 ACL has an operator for softmax" in regions[1]


def test_it_says_what_a_region_gained(command):
    command("report", network(), "--target", "cpu")
    assert "Region 0: 1 kernel. Joining layers spares it 1 tensor of 60 KiB in all" in text(page())


@pytest.mark.parametrize("target", ["cpu", "adreno-650"])
def test_the_chart_has_textures_that_never_overlap_and_needs_no_driver(layers_apart, command, monkeypatch, target):
    monkeypatch.setattr(drivers, "platforms", list)
    command("report", network(), "--target", target, "--memory", "texture")
    assert "Nothing was run or timed" in text(page())
    assert "GFLOP/s" not in text(page())
    places = [[float(box.get(key)) for key in ("x", "y", "width", "height")] for box in boxes("texture")]
    assert len(places) == 3
    for number, (x, y, width, height) in enumerate(places):
        for left, top, other_width, other_height in places[:number]:
            across, down = (
                min(x + width, left + other_width) - max(x, left),
                min(y + height, top + other_height) - max(y, top),
            )
            assert min(across, down) < 0.02


def test_the_chart_has_cascades_rings_and_streamed_weights(layers_apart, command):
    command("report", network(), "--target", "cpu", "--optimize", "size")
    assert boxes("cascade")
    assert re.search(r"Conv#0, Relu#1 float32\[1×32×48×10\].* as a ring of \d rows", text(boxes("ring")[0]))
    command("report", network(), "--target", "cpu", "--weight-budget", "4096")
    assert boxes("weight")
    assert "weight_budget=4 KiB" in text(page())


def test_it_shows_python_ops_and_plans_without_temporaries(command):
    Path("ops.py").write_text('import texelc\nRELU = texelc.PythonOp("Relu", abs)')
    command("report", graph("y = Relu(x)", FEEDS), "--custom-ops", "ops.py")
    assert "A Python function computes it" in text(page())
    assert "no temporaries" in text(page())


def test_names_stay_text_and_the_page_loads_nothing(command, tmp_path):
    model = network()
    for node in model.graph.node:
        node.name = ODD
    model.graph.input[0].name = model.graph.node[0].input[0] = ODD
    command("report", model, "--target", "cpu", "--optimize", "size", "-o", "odd.html")
    command("report", network(), "--target", "cpu", "--optimize", "size")
    odd, plain = page("odd.html"), page()
    assert {each.tag for each in odd.iter()} == {each.tag for each in plain.iter()}
    assert ODD.replace("\n", "\\n") in [each.text for each in odd.iter("code")]
    assert [each.text for each in odd.iter("pre")] == [each.text for each in plain.iter("pre")]
    assert not re.search(r"<script|src=|href=\"[^#]|url\(|@import", Path("odd.html").read_text("utf-8"))
    assert {each.name for each in tmp_path.iterdir()} == {"m.onnx", "m.html", "odd.html"}


def test_wrong_files_are_refused(command, capsys):
    assert "would replace the model" in command("report", network(), "-o", "m.onnx", status=1)
    assert "cannot write" in command("report", network(), "--target", "cpu", "-o", "no/where.html", status=1)
    for name in ("report", "compare"):
        assert cli.main([name, "m.texelc"]) == 1
        assert "pass the ONNX model" in capsys.readouterr().err


def test_the_stripes_of_a_layer_add_up_to_its_work():
    plain, striped = (
        texelc.compile(network(), target="cpu", optimize=goal).stats() for goal in ("performance", "size")
    )
    assert striped["launches"] > plain["launches"]
    assert striped["flops"] == plain["flops"]
