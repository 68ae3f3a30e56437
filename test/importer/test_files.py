"""Files as people save them."""

import codecs

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.onnx_graphs import check, graph, random

import texelc
from texelc.compiler.importer.reading.source import Source

FEEDS, WEIGHT = {"x": random(2, 3)}, random(3, 4)


def model():
    return graph("y = MatMul(x, w)", FEEDS, w=WEIGHT)


def save_external(path, location="weights.bin"):
    onnx.save(model(), path, save_as_external_data=True, location=location, size_threshold=0)


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("form", ["protobuf", "json", "textproto", "onnxtxt"])
def test_the_content_decides_the_format(tmp_path, form):
    path = tmp_path / "mödel 'a' \"b\".onnx"
    onnx.save(model(), path, format=form)
    for source in (path, str(path), path.read_bytes(), codecs.BOM_UTF8 + path.read_bytes()):
        np.testing.assert_allclose(Source(source).graph.constants["w"], WEIGHT, rtol=1e-5)


@pytest.mark.parametrize(
    ("start", "kind"),
    [(b"GGUF\3\0\0\0", "a GGUF file"), (b"\x14\0\0\0ORTM", "ORT format"), (b"\x1c\0\0\0TFL3", "TensorFlow Lite")],
)
def test_a_model_of_another_runtime_is_named(tmp_path, start, kind):
    with (tmp_path / "model.onnx").open("wb") as file:
        file.write(start)
        file.truncate(3 << 30)  # It is too large for ONNX, as many such files are, but takes no room.
    for source in tmp_path / "model.onnx", start + bytes(100):
        with pytest.raises(texelc.UnsupportedError, match=kind):
            texelc.compile(source)


def test_a_producer_may_have_the_name_of_such_a_format():
    named = model()
    named.producer_name = "TFL3"
    assert named.SerializeToString()[4:8] == b"TFL3"
    check(named.SerializeToString(), FEEDS)


def test_brackets_in_the_bytes_of_a_weight_are_no_nesting(tmp_path):
    weight = np.frombuffer(b"({" * 600, np.float32).reshape(3, 100)
    onnx.save(graph("y = MatMul(x, w)", FEEDS, w=weight), tmp_path / "m", format="textproto")
    np.testing.assert_array_equal(Source(tmp_path / "m").graph.constants["w"], weight)


def test_external_data_is_read_from_beside_the_model(tmp_path):
    (tmp_path / "données").mkdir()
    save_external(tmp_path / "model.onnx", "données/w 1.bin")
    weight = Source(tmp_path / "model.onnx").graph.constants["w"]
    np.testing.assert_array_equal(weight, WEIGHT)
    assert not weight.flags.writeable


def test_a_download_cache_links_model_and_data_into_one_folder(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    save_external(blobs / "model.onnx")
    for number, name in enumerate(["model.onnx", "weights.bin"]):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(number)))
    np.testing.assert_array_equal(Source(snapshot / "model.onnx").graph.constants["w"], WEIGHT)


@pytest.mark.parametrize("indices", [[1, 11], [[0, 1], [2, 3]]])
def test_a_sparse_initializer_is_expanded(indices):
    proto = graph("y = MatMul(x, w)", FEEDS)
    parts = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.int64(indices))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3, 4]))
    assert Source(proto).graph.constants["w"].tolist() == [[0, 5, 0, 0], [0] * 4, [0, 0, 0, 7]]


def test_unknown_dimensions_have_many_spellings():
    proto = model()
    proto.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, [-1, "?", None, "batch", 0]))
    assert Source(proto).signature.inputs[0].shape == (None, None, None, "batch", 0)


def test_names_stay_text():
    names = ['a"b\\', "*/ #error\n<script>", "../\0é"]
    nodes = [helper.make_node("Neg", names[i : i + 1], names[i + 1 : i + 2], name=names[1] + "@@") for i in (0, 1)]
    ports = [[helper.make_tensor_value_info(name, 1, [2, 3])] for name in names[::2]]
    data = helper.make_model(helper.make_graph(nodes, "g", *ports)).SerializeToString()
    check(data.replace(b"@@", b"\xff\xfe"), {names[0]: FEEDS["x"]}, [FEEDS["x"]])
