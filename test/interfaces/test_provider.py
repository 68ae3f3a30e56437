"""The execution provider takes what it can, and gives the CPU provider's results."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support.onnx_graphs import parsed, random, reference
from support.provider import CPU, NAME, assert_same, lora_model, parts, session, with_adapter

import texelc
from texelc.interfaces.provider import parts as running

X = random(3, 64)
W = random(64, 64)
LAYER = "g (float[n, 64] x) => (float[n, 64] y) { [product] p = MatMul(x, w)  y = Tanh(p) }"
UNSUPPORTED = "ai.onnx.ml.Scaler<offset = [1.0], scale = [0.5]>"


def with_ml(text, **weights):
    model = parsed(text, **weights)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


def agrees(ours, model, feeds, tolerance=1e-5):
    assert_same(ours.run(None, feeds), reference(model, feeds), tolerance)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "texelc.provider")
    return lambda level=logging.INFO: "\n".join(
        each.getMessage() for each in caplog.records if each.name == "texelc.provider" and each.levelno == level
    )


@pytest.fixture(autouse=True)
def nothing_moves_unnoticed(request, caplog):
    """A part that fell back to the CPU would pass any test of results."""
    yield
    if "moves" not in request.node.name:
        assert [each.getMessage() for each in caplog.get_records("call") if each.levelno >= logging.WARNING] == []


def test_a_whole_model_is_one_part_at_any_size():
    ours = session(model := parsed(LAYER, w=W))
    assert ours.get_providers() == [NAME, CPU] and parts(ours) == [["MatMul", "Tanh"]]
    for rows in 3, 100, 0:
        agrees(ours, model, {"x": random(rows, 64)})


def test_a_device_can_be_picked_from_onnxruntimes_list():
    texelc.provider.register()
    texelc.provider.register()
    (device,) = [each for each in ort.get_ep_devices() if each.ep_name in texelc.provider.get_ep_names()]
    (settings := ort.SessionOptions()).add_provider_for_devices([device], {"take_small_parts": "1"})
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    ours = ort.InferenceSession((model := parsed(LAYER, w=W)).SerializeToString(), settings)
    assert parts(ours) == [["MatMul", "Tanh"]]
    agrees(ours, model, {"x": X})


def test_a_path_around_the_cpu_makes_two_parts_and_the_log_says_why(log):
    model = with_ml(
        f"""g (float[n, 64] x) => (float[n, 64] y, float[n, 64] a)
        {{ a = MatMul(x, w)  [scale] b = {UNSUPPORTED}(a)  c = Add(a, b)  y = Tanh(c) }}""",
        w=W,
    )
    ours = session(model)
    assert parts(ours) == [["Add", "Tanh"], ["MatMul"]]
    assert "3 of the 4 nodes" in log() and 'Scaler "scale": texelc lacks the op ai.onnx.ml.Scaler' in log()
    for _ in range(3):  # From the second run on, onnxruntime lays the inner tensors out in one block.
        agrees(ours, model, {"x": random(40, 64)})


def test_strings_and_sequences_stay_on_the_cpu(log):
    model = parsed(
        """g (string[n] words, float[n, 64] x) => (seq(float[n, 64]) pair) {
        numbers = Cast<to = 1>(words)  axes = Constant<value_ints = [1]>()  column = Unsqueeze(numbers, axes)
        y = Mul(x, column)  pair = SequenceConstruct(x, y) }"""
    )
    ours, feeds = session(model), {"words": np.array(["1", "2.5", "-3"], object), "x": X}
    assert parts(ours) == [["Mul", "Unsqueeze"]]
    assert "the element type string" in log() and '"pair" would pass between the CPU and the device' in log()
    assert_same(ours.run(None, feeds)[0], reference(model, feeds)[0])


@pytest.mark.parametrize(("width", "taken"), [(8, []), (2048, [["MatMul", "Tanh"]])])
def test_a_part_must_save_more_than_its_copies_cost(log, width, taken):
    text = f"g (float[16, {width}] x) => (float[16, {width}] y) {{ p = MatMul(x, w)  y = Tanh(p) }}"
    assert parts(session(parsed(text, w=random(width, width)), take_small_parts=False)) == taken
    assert ("too small" in log()) == (not taken)


def test_a_large_tensor_is_not_copied_for_one_cheap_op():
    model = parsed("g (float[n, 3, 1080, 1920] x) => (float[n, 3, 1080, 1920] y) { y = Relu(x) }")
    assert parts(session(model, take_small_parts=False)) == []


BRANCHES = """g (float[n, 64] x) => (float[n, 64] y) <float zero = {{0}}> {{
    sum = ReduceSum<keepdims = 0>(x)  positive = Greater(sum, zero)
    y = If(positive) <
        then_branch = t () => (float[n, 64] a) <float two = {{2}}> {{ p = MatMul(x, w)  a = Mul(p, two) }},
        else_branch = e () => (float[n, 64] b) {{ q = {}(x)  b = MatMul(q, w) }}> }}"""


def test_a_branch_is_taken_with_its_subgraphs():
    ours = session(model := parsed(BRANCHES.format("Neg"), w=W))
    assert parts(ours) == [["Greater", "If", "ReduceSum"]]
    for x in np.abs(X), -np.abs(X):
        agrees(ours, model, {"x": x})


def test_a_branch_that_stays_on_the_cpu_gives_up_what_is_inside_it(log):
    ours = session(model := with_ml(BRANCHES.format(UNSUPPORTED), w=W))
    assert parts(ours) == [["Greater", "ReduceSum"], ["MatMul"], ["MatMul", "Mul"]]
    assert "its subgraph holds Scaler" in log()
    for x in np.abs(random(40, 64)), -np.abs(random(40, 64)):
        agrees(ours, model, {"x": x})


@pytest.mark.parametrize(("op", "taken"), [("Neg", ["Loop"]), (UNSUPPORTED, ["MatMul", "Tanh"])])
def test_a_loop(op, taken):
    model = with_ml(
        f"""g (float[n, 64] x, int64 turns) => (float[n, 64] y, float[t, n, 64] all) {{
        y, all = Loop(turns, "", x) <body = b (int64 i, bool going, float[n, 64] h)
            => (bool going_on, float[n, 64] next, float[n, 64] each) {{
            going_on = Identity(going)  each = {op}(h)  p = MatMul(each, w)  next = Tanh(p) }}> }}""",
        w=W / 8,
    )
    ours = session(model)
    assert taken in parts(ours)
    agrees(ours, model, {"x": random(40, 64), "turns": np.array(3)})


@pytest.mark.filterwarnings("ignore:the model is compiled again for each new shape")
def test_the_decoder_inside_beam_search():
    """That op runs on the CPU, and touches its subgraph's tensors without asking where they are."""
    decoder = parsed(
        """d (int32[b, s] input_ids, int32[b, s] position_ids, int32[b, t] attention_mask, float[2, b, 2, p, 32] past_0)
        => (float[b, s, 500] logits, float[2, b, 2, t, 32] present_0) { x = Gather(table, input_ids)
        y, present_0 = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, bias, attention_mask, past_0)
        z = Add(x, y)  logits = MatMul(z, head) }""",
        table=random(500, 64),
        w=random(64, 192) / 8,
        bias=random(192),
        head=random(64, 500) / 8,
    )
    settings = {"most": np.int32([7]), "least": np.int32([1]), "beams": np.int32([3]), "count": np.int32([2])}
    penalties = {"length": np.float32([1]), "repetition": np.float32([1])}
    model = parsed("g (int32[b, s] ids) => (int32[b, r, m] texts, float[b, r] scores) {}", **settings, **penalties)
    search = {"domain": "com.microsoft", "decoder": decoder.graph, "eos_token_id": 1, "pad_token_id": 0}
    inputs = ["ids", *settings, *penalties]
    model.graph.node.append(onnx.helper.make_node("BeamSearch", inputs, ["texts", "scores"], **search))
    ours = session(model)
    assert parts(ours) == [["Add", "Attention", "Gather", "MatMul"]]
    agrees(ours, model, {"ids": np.int32([[5, 6, 7, 8], [9, 10, 11, 12]])}, 1e-4)


def test_onnxruntimes_fused_ops_and_packed_weights():
    model = parsed(
        """g (float[1, n, 64] x) => (float[1, n, 64] y) {
        p = com.microsoft.MatMulNBits<K = 64, N = 64, bits = 4, block_size = 32>(x, codes, scales)
        g = com.microsoft.BiasGelu(p, bias)  y = com.microsoft.SkipLayerNormalization(g, x, bias, bias) }""",
        codes=random(64, 2, 16, dtype="uint8"),
        scales=random(128) / 8,
        bias=random(64),
    )
    ours = session(model)
    assert parts(ours) == [["BiasGelu", "MatMulNBits", "SkipLayerNormalization"]]
    agrees(ours, model, {"x": X[None]}, 1e-4)


def test_a_weight_is_unpacked_in_the_part_that_needs_it():
    model = with_ml(
        f"""g (float[n, 64] x) => (float[n, 64] y) <float scale = {{0.1}}>
        {{ w = DequantizeLinear(codes, scale)  a = Neg(x)  b = {UNSUPPORTED}(a)  y = MatMul(b, w) }}""",
        codes=random(64, 64, dtype="int8"),
    )
    ours = session(model)
    assert parts(ours) == [["DequantizeLinear", "MatMul"], ["Neg"]]
    agrees(ours, model, {"x": X})


DROPPING = """g (float[{0}, 64] x) => (float[{0}, 64] y, bool[{0}, 64] mask)
    <float ratio = {{0.5}}, bool training = {{1}}>
    {{ p = MatMul(x, w)  [drop] d, mask = Dropout<seed = 1>(p, ratio, training)  y = Tanh(d) }}"""


@pytest.mark.parametrize("rows", ["3", "n"])
def test_only_a_node_that_the_compiler_refuses_moves_to_the_cpu(log, rows):
    ours = session(parsed(DROPPING.format(rows), w=W / 8))
    for _ in range(2):
        y, mask = ours.run(None, {"x": X})
        assert 0.3 < mask.mean() < 0.7
        assert_same([y], [np.tanh(X @ W / 4) * mask])
    assert log(logging.WARNING).startswith('a node moves to the CPU: Dropout "drop": training mode')
    assert "\n" not in log(logging.WARNING) and "2 of the 3 nodes of the graph, in 2 parts" in log()


def test_without_the_cpu_a_refusal_is_an_error():
    (settings := ort.SessionOptions()).add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    texelc.provider.register()
    ours = ort.InferenceSession(parsed(DROPPING.format("n"), w=W).SerializeToString(), settings, [NAME])
    with pytest.raises(Exception, match='Dropout "drop": training mode'):
        ours.run(None, {"x": X})


def test_bad_input_is_an_error_after_which_the_part_stays_on_the_device():
    model = parsed("g (float[n, k] x, float[j, m] z) => (float[n, m] y) { [product] y = MatMul(x, z) }")
    ours = session(model)
    with pytest.raises(Exception, match='texelc: MatMul "product"'):
        ours.run(None, {"x": X, "z": X})
    agrees(ours, model, {"x": X, "z": W})


def test_an_index_out_of_range_is_an_error():
    ours = session(parsed("g (int64[n] i) => (float[n, 64] y) { [look] y = Gather(w, i) }", w=W))
    with pytest.raises(InvalidArgument, match=r'texelc: .*"look"'):
        ours.run(None, {"i": np.array([1, 64])})
    assert_same(ours.run(None, {"i": np.array([1, 63])}), [W[[1, 63]]])


def test_a_lora_adapter_counts_in_the_runs_that_have_it(tmp_path):
    ours, (a, b) = session(lora_model()), (random(64, 32), random(32, 64))
    active, _adapter = with_adapter(tmp_path, a=a, b=b)
    assert parts(ours) == [["Gemm", "MatMul", "MatMul"]]
    for _ in range(2):
        assert_same(ours.run(None, {"x": X}), [X @ W])
        assert_same(ours.run(None, {"x": X}, active), [X @ W + X @ a @ b])


def test_a_replaced_initializer_counts(log):
    (settings := ort.SessionOptions()).add_initializer("w", value := ort.OrtValue.ortvalue_from_numpy(W / 8))
    ours = session(parsed(LAYER, w=W), settings)
    assert_same(ours.run(None, {"x": X}), [np.tanh(X @ value.numpy())])
    assert parts(ours) == [["Tanh"]] and 'add_initializer replaces "w"' in log()


def test_weights_in_files_and_in_the_options(tmp_path):
    onnx.save(parsed(LAYER, w=W), path := tmp_path / "m.onnx", save_as_external_data=True)
    assert_same(session(path).run(None, {"x": X}), [np.tanh(X @ W)])
    (settings := ort.SessionOptions()).add_external_initializers(["w"], [value := ort.OrtValue.ortvalue_from_numpy(-W)])
    ours = session(path, settings)
    assert_same(ours.run(None, {"x": X}), [np.tanh(X @ value.numpy())])
    assert parts(ours) == [["MatMul", "Tanh"]]


def test_options_reach_the_compiler(monkeypatch):
    models = []
    monkeypatch.setattr(running, "compile", lambda *a, **k: models.append(texelc.compile(*a, **k)) or models[-1])
    options = {"precision": "fp16", "shapes": {"x": (range(1, 9), 64)}, "keep_fp32": ["product"], "quantize": None}
    ours = session(model := parsed(LAYER, w=W), memory_budget="1MiB", **options)
    assert (stats := models[0].stats())["precision"] == "fp16" and stats["ranges"] == {"x": (range(1, 9), 64)}
    assert stats["weight_bytes"] == W.nbytes
    agrees(ours, model, {"x": X}, 1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "fp16"}, 'no option "precison": did you mean "precision"'),
        ({"precision": "fp8"}, "precision is 'fp8'"),
        ({"device": "no such thing"}, "no OpenCL device matches"),
        ({"keep_fp32": ["prodct"]}, 'did you mean "product"'),
        ({"keep_fp32": "product"}, "give a list"),
        ({"last_position": ["z"]}, "has no such output"),
        ({"shapes": {"x": (3, 65)}}, "axis 1 differs"),
        ({"custom_ops": [object()]}, "passes options as text"),
        ({"memory_budget": "lots"}, "lots"),
    ],
)
def test_a_bad_option_stops_the_session(options, message):
    with pytest.raises((InvalidArgument, ort.capi.onnxruntime_pybind11_state.Fail), match=message):
        session(parsed(LAYER, w=W), **options)


def test_last_position_needs_an_output_that_only_texelc_touches():
    text = "g (float[1, n, 64] x) => (float[1, n, 64] y, float[1, n, 64] z) {{ y = MatMul(x, w)  z = {}(y) }}"
    ours = session(parsed(text.format("Neg"), w=W), last_position=["y"])
    assert_same(ours.run(None, {"x": X[None]}), [X[None, -1:] @ W, -X[None] @ W])
    for name in "yz":
        with pytest.raises(InvalidArgument, match=f'"{name}", which is computed or read outside'):
            session(with_ml(text.format(UNSUPPORTED), w=W), last_position=[name])


def test_threads_and_the_parallel_executor():
    (settings := ort.SessionOptions()).execution_mode = ort.ExecutionMode.ORT_PARALLEL
    model = with_ml(
        f"""g (float[40, 64] x) => (float[40, 64] y, float[40, 64] z)
        {{ y = MatMul(x, w)  a = {UNSUPPORTED}(x)  z = Tanh(a) }}""",
        w=W,
    )
    ours, inputs = session(model, settings), [random(40, 64, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(lambda x: ours.run(None, {"x": x}), inputs), strict=True):
            assert_same(results, [x @ W, np.tanh((x - 1) / 2)])
