"""`texelc.InferenceSession`, member by member against onnxruntime's."""

import inspect
import json
import queue
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi import _pybind_state as native
from support.onnx_graphs import random
from support.provider import CPU, NAME, assert_same, lora_model, with_adapter

import texelc

TEXT = """<ir_version: 10, opset_import: ["" : 21], producer_name: "maker", domain: "org.example", model_version: 7,
    doc_string: "Scales.", metadata_props: ["character" : "a b 字"]>
    scale (float[batch, 3] x, float[3] gain) => (float[batch, 3] y, int64[2] size) <float[3] gain = {1, 2, 3}>
    { y = Mul(x, gain) size = Shape(x) }"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    onnx.save(onnx.parser.parse_model(TEXT), path := tmp_path_factory.mktemp("session") / "model.onnx")
    return path


@pytest.fixture(scope="module")
def sessions(path):
    keywords = {"enable_fallback": 0, "disabled_optimizers": ["ConstantFolding"], "read_config_from_model": 0}
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    return [kind(path, None, providers, **keywords) for kind in (texelc.InferenceSession, ort.InferenceSession)]


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def plain(value):
    """Turns a result of either library into lists and dicts that can be compared."""
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.tolist()
    if hasattr(value, "is_tensor"):
        asked = "shape data_type element_type device_name has_value is_tensor is_sparse_tensor is_tensor_sequence"
        return [plain(getattr(value, name)()) for name in (*asked.split(), "tensor_size_in_bytes", "numpy")]
    if type(value).__name__ in ("NodeArg", "Metadata", "ModelMetadata"):
        return {name: getattr(value, name) for name in {*public(value)}}
    return value


def in_the_background(session, feed):
    calls = queue.Queue()
    session.run_async(["y"], feed, lambda *arguments: calls.put(arguments), "mine")
    results, data, error = calls.get(timeout=100)
    return results, data, bool(error)


def through_pointers(session):
    x, y, binding = X.copy(), np.zeros_like(X), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("size")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    x += 1
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    vector = binding.get_outputs_as_ortvaluevector()
    return plain([y, binding.copy_outputs_to_cpu(), binding.get_outputs(), len(vector)])


def through_values(session):
    binding, y = session.io_binding(), ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32)
    binding.bind_cpu_input("x", X + 1)
    binding.bind_output("size")
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    x = session.create_ortvalue_from_shape_and_type(X.shape, np.float32, "cpu")
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    x.update_inplace(X)
    session.run_with_iobinding(binding)
    return y, binding.copy_outputs_to_cpu()


def through_vectors(session):
    x, feeds, fetches = ort.OrtValue.ortvalue_from_numpy(X), native.OrtValueVector(), native.OrtValueVector()
    feeds.push_back(x._get_c_value())
    host = ort.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [host])
    return fetches[0].numpy().copy()


def refuses_assignments(session):
    with pytest.raises((texelc.Error, native.Fail)):
        session.get_provider_graph_assignment_info()
    return "refused"


USES = {
    "run": lambda s: [s.run(None, {"x": X}), s.run(["size", "y"], {"x": X.tolist(), "gain": X[1]}, ort.RunOptions())],
    "run_async": lambda s: [in_the_background(s, {"x": X}), in_the_background(s, {"x": X[0]})],
    "run_with_ort_values": lambda s: s.run_with_ort_values([], {"x": ort.OrtValue.ortvalue_from_numpy(X)}),
    "run_with_ortvaluevector": through_vectors,
    "run_with_iobinding": through_pointers,
    "create_ortvalue_from_shape_and_type": through_values,
    "io_binding": lambda s: public(s.io_binding()),
    "get_session_options": lambda s: type(s.get_session_options()),
    "get_input_epdevices": lambda s: len(s.get_input_epdevices()),
    "get_input_memory_infos": lambda s: [(each.name, each.device_id) for each in s.get_input_memory_infos()],
    "get_output_memory_infos": lambda s: [(each.name, each.device_id) for each in s.get_output_memory_infos()],
    "get_provider_graph_assignment_info": refuses_assignments,
    "set_ep_dynamic_options": lambda s: s.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"}),
    "set_tuning_results": lambda s: s.set_tuning_results([]),
}
"""How to use the members that take arguments, or whose results cannot be compared as they are."""


@pytest.mark.parametrize("name", public(ort.InferenceSession))
def test_a_member_takes_and_gives_what_onnxruntimes_does(sessions, name):
    ours, theirs = (list(inspect.signature(getattr(each, name)).parameters) for each in sessions)
    assert ours == theirs
    ours, theirs = (plain(USES[name](each) if name in USES else getattr(each, name)()) for each in sessions)
    assert ours == theirs


def test_clients_find_the_path_or_the_bytes(path):
    for source in (path, path.read_bytes()):
        ours, theirs = texelc.InferenceSession(source), ort.InferenceSession(source)
        assert (ours._model_path, ours._model_bytes) == (theirs._model_path, theirs._model_bytes)


def test_an_artifact_keeps_the_metadata_whatever_the_case_of_its_suffix(sessions, tmp_path):
    expected = sessions[0].run(["y"], {"x": X})
    sessions[0].model.save(tmp_path / "MODEL.TEXELC")
    loaded = texelc.InferenceSession(tmp_path / "MODEL.TEXELC")
    assert loaded.get_modelmeta().custom_metadata_map == {"character": "a b 字"}
    np.testing.assert_array_equal(loaded.run(["y"], {"x": X}), expected)


def test_profiling_writes_an_event_for_each_run(path, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = texelc.InferenceSession(path, options)
    session.run(None, {"x": X})
    (event,) = json.loads(Path(session.end_profiling()).read_text())
    assert event["name"] == "model_run" and event["dur"] > 0


def test_a_binding_that_does_not_fit_writes_nothing(sessions):
    session, y, size = sessions[0], np.zeros_like(X), np.zeros(3, np.int64)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_output("size", "cpu", 0, np.int64, size.shape, size.ctypes.data)
    with pytest.raises(texelc.InputError, match=r'"size" holds int64\[3\], not int64\[2\]'):
        session.run_with_iobinding(binding)
    assert not y.any()
    with pytest.raises(texelc.InputError, match=r"model\.bind"):
        binding.bind_output("y", "cuda")
    with pytest.raises(texelc.InputError, match='no output "z"'):
        session.run(["z"], {"x": X})


def test_several_open_axes_get_a_general_plan_at_once():
    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }'
    session = texelc.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], -X)
    assert all(isinstance(size, range) for size in session.model.stats()["ranges"]["x"])


def test_a_lora_adapter_counts_in_the_runs_that_have_it(tmp_path):
    source, feeds = lora_model().SerializeToString(), {"x": random(3, 64)}
    ours, theirs = texelc.InferenceSession(source), ort.InferenceSession(source)
    active, _adapter = with_adapter(tmp_path, a=random(64, 4), b=random(4, 64))
    for options in active, ort.RunOptions():
        assert_same(ours.run(None, feeds, options), theirs.run(None, feeds, options))
    assert not np.allclose(ours.run(None, feeds, active), ours.run(None, feeds))
    (tmp_path / "other").mkdir()
    unfit, _other = with_adapter(tmp_path / "other", c=random(64, 4))
    with pytest.raises(texelc.InputError, match=r"LoRA adapter .* does not fit.*name: c"):
        ours.run(None, feeds, unfit)


def test_options_that_replace_initializers_are_refused(path, tmp_path):
    gain = ort.OrtValue.ortvalue_from_numpy(X[0])
    replacing, external = ort.SessionOptions(), ort.SessionOptions()
    replacing.add_initializer("gain", gain)
    external.add_external_initializers(["gain"], [gain])
    with pytest.raises(texelc.UnsupportedError, match='add_initializer for "gain"'):
        texelc.InferenceSession(path, replacing)
    with pytest.raises(texelc.UnsupportedError, match="options bring tensors"):
        texelc.InferenceSession(path, external)


def test_harmless_options_are_left_as_they_were(path, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = file = str(tmp_path / "optimized.onnx")
    options.add_initializer("of another model", value := ort.OrtValue.ortvalue_from_numpy(X))
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_free_dimension_override_by_name("batch", 2)
    session = texelc.InferenceSession(path, options)
    np.testing.assert_array_equal(session.run(["y"], {"x": value})[0], X * np.float32([1, 2, 3]))
    assert (options.optimized_model_filepath, list(tmp_path.iterdir())) == (file, [])


def test_the_providers_options_count(path):
    for arguments in ([[(NAME, {"precision": "fp16"}), CPU]], [[CPU, NAME], [{}, {"precision": "fp16"}]]):
        session = texelc.InferenceSession(path, None, *arguments)
        session.run(None, {"x": X})
        assert session.model.stats()["precision"] == "fp16"
    with pytest.raises(texelc.UnsupportedError, match='cannot change "precision"'):
        session.set_providers([(NAME, {"precision": "fp32"})])
    with pytest.raises(texelc.OptionError, match='did you mean "precision"'):
        texelc.InferenceSession(path, precison="fp16")


def test_a_session_runs_without_onnxruntime(path):
    script = f"""if True:
        import sys
        sys.modules["onnxruntime"] = None
        import texelc
        print(texelc.InferenceSession({str(path)!r}).run(["y"], {{"x": [[1, 1, 1]]}})[0])
        try:
            texelc.provider.register()
        except texelc.UnsupportedError as error:
            print(error)"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith('[[1. 2. 3.]]\nthe execution provider needs the module "onnxruntime"')
