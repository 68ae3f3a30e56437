"""Sessions of onnxruntime with texelc's provider in front, and what they gave to it."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import texelc
from support.onnx_graphs import parsed, random

NAME, CPU = "TexelcExecutionProvider", "CPUExecutionProvider"


def session(model, settings=None, **options):
    """Returns a session that takes even small parts, unless `options` say otherwise."""
    texelc.provider.register()
    settings = settings or ort.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(
        source, settings, [(NAME, {"take_small_parts": True} | options), CPU], enable_fallback=0
    )


def parts(session):
    """Returns the ops of each part that texelc has taken, by onnxruntime's own account."""
    taken = (each for each in session.get_provider_graph_assignment_info() if each.ep_name == NAME)
    return sorted(sorted(node.op_type for node in each.get_nodes()) for each in taken)


def assert_same(actual, expected, tolerance=1e-5):
    """Floats may be off by `tolerance` of the largest one."""
    for own, wanted in zip(actual, expected, strict=True):
        assert (own.dtype, own.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(own, wanted, rtol=0, atol=tolerance * float(np.abs(wanted).max(initial=0)))
        else:
            np.testing.assert_array_equal(own, wanted)


def with_adapter(folder, **weights):
    """Returns run options with an active LoRA adapter of these weights, and the adapter, which must outlive them."""
    adapter, path = ort.AdapterFormat(), str(Path(folder, "weights.onnx_adapter"))
    values = {name: ort.OrtValue.ortvalue_from_numpy(each) for name, each in weights.items()}
    adapter.set_parameters(values)
    adapter.export_adapter(path)
    options, loaded = ort.RunOptions(), ort.LoraAdapter()
    loaded.Load(path)
    options.add_active_adapter(loaded)
    return options, loaded


def lora_model():
    """Returns a layer in the form that onnxruntime's adapters need: its two factors are empty unless they are fed."""
    text = """g (float[n, 64] x, float[64, rank] a, float[rank, 64] b) => (float[n, 64] y)
        { base = MatMul(x, w)  narrow = MatMul(x, a)  change = MatMul(narrow, b)  y = Add(base, change) }"""
    return parsed(text, w=random(64, 64), a=random(64, 0), b=random(0, 64))
