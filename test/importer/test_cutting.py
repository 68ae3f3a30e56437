"""`outputs=` cuts a graph, and a refusal lists all that is lacking as the model is opened."""

import numpy as np
import pytest
from support.onnx_graphs import random

import texelc

MODEL = b"""<ir_version: 10, opset_import: ["" : 21, "acme" : 1, "com.microsoft" : 1]>
    g (float[n, 3] x, float[n, 3] late, string[1] words, seq(float[3]) many) => (float[n, 3] y, string[1] same)
    {
        [negate] hidden = Neg(x)
        positive = Relu(hidden)
        [blur] blurred = acme.Blur(positive, late, many)
        [narrow] text = Cast<to = 14>(blurred)
        [gelu] y = com.microsoft.Gelu<fast = 1>(text)
        same = Identity(words)
    }"""
X = random(2, 3)


def test_a_refusal_lists_ops_attributes_and_types_before_any_shape_is_known():
    with pytest.raises(texelc.UnsupportedError) as raised:
        texelc.compile(MODEL, target="cpu")
    assert [line.strip() for line in str(raised.value).splitlines()[1:]] == [
        'Cast (the element type complex64 is not supported): "narrow"',
        'acme.Blur: "blur"',
        'com.microsoft.Gelu (the attribute fast is not supported): "gelu"',
        'the input "words" has the unsupported element type string',
        'the input "many" is of sequence type; only tensors are supported',
        'the output "same" has the unsupported element type string',
    ]


@pytest.mark.parametrize("unread", [{}, {"late": X}])
def test_a_cut_leaves_out_what_comes_after_it(unread, tmp_path):
    model = texelc.compile(MODEL, outputs=["positive", "hidden", "x"])
    model.run({"x": X, **unread})
    model.save(tmp_path / "cut.texelc")
    results = texelc.load(tmp_path / "cut.texelc").run({"x": X, **unread})
    assert list(results) == ["positive", "hidden", "x"]
    np.testing.assert_array_equal(list(results.values()), [np.maximum(-X, 0), -X, X])


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["hiden"], 'did you mean "hidden"'),
        (["negate"], 'did you mean "hidden"'),
        (["x", "x"], "twice"),
        ("hidden", "must be a list"),
        ([], "must be a list"),
    ],
)
def test_a_cut_must_name_tensors(outputs, message):
    with pytest.raises(texelc.OptionError, match=message):
        texelc.compile(MODEL, target="cpu", outputs=outputs)
