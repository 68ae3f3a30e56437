import json
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from support import plans

from texelc.runtime.format.files import artifact, profiles
from texelc.runtime.opencl import description, devices
from texelc.tools import cli
from texelc.tools.commands import tune
from texelc.tools.common import reference

SHAPE = (1, 2, 3, 4)
SCALE_AND_SHIFT = """
<ir_version: 8, opset_import: ["" : 17]>
scale (float[n, 2, h, w] x) => (float[n, 2, h, w] y) <float[2, 1, 1] k = {1, 2}, float one = {%s}> {
    t = Mul(x, k)
    y = Add(t, one)
}
"""


@pytest.fixture
def texelc(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds m.onnx, and m.texelc for SHAPE."""
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(SCALE_AND_SHIFT % 1), "m.onnx")
    artifact.write("m.texelc", plans.SIGNATURE, [plans.scale_and_shift(SHAPE)])

    def run(line, status=0):
        try:
            actual = cli.main(line.split())
        except SystemExit as stop:
            actual = stop.code
        output = capsys.readouterr()
        assert actual == status, output
        return output.out + output.err

    return run


def test_devices_lists_each_and_writes_a_profile(texelc, device, tmp_path):
    listing = texelc("devices").splitlines()
    assert len(listing) == 1 + len(devices.available())
    assert [device.name.strip() in line for line in listing if line.startswith("*")] == [True]
    texelc("devices --json -o board.json")
    assert texelc("devices --json") == (tmp_path / "board.json").read_text()
    assert profiles.read_profile("board.json") == description.describe(device)


@pytest.mark.parametrize("given", ["x.npy", "x=x.npy", "all.npz", "x=all.npz", "bare.npz", "x=bare.npz", "swapped.npy"])
def test_run_reads_and_writes_arrays(texelc, given):
    x = plans.sample(SHAPE)
    np.save("x.npy", x)
    np.savez("all.npz", x=x)
    np.savez("bare.npz", x)
    np.save("swapped.npy", x.astype(">f4"))
    assert "y       float32  [1, 2, 3, 4]" in texelc(f"run m.texelc -i {given} -o out.npz")
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["y"], plans.expected(x))


def test_a_suffix_counts_in_any_case(texelc):
    texelc("run m.texelc -o OUT.NPY")
    assert np.load("OUT.NPY").shape == SHAPE


def test_output_names_a_tensor(texelc):
    texelc("compile m.onnx --shape x=1x2x3x4 --output t -o cut.texelc")
    assert "ok" in texelc("run cut.texelc --reference m.onnx -o out.npz")
    assert list(np.load("out.npz")) == ["t"]
    assert 'outputs names "u"' in texelc("run m.onnx --output u", status=1)


def test_seeded_inputs_repeat(texelc):
    assert texelc("run m.texelc") == texelc("run m.texelc --seed 0") != texelc("run m.texelc --seed 1")


@pytest.mark.parametrize("oracle", ["onnxruntime", "onnx.reference"])
def test_check_tells_right_from_wrong(texelc, oracle, monkeypatch):
    if oracle == "onnx.reference":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    onnx.save(onnx.parser.parse_model(SCALE_AND_SHIFT % 1.01), "other.onnx")
    assert f"against {oracle}" in texelc("run m.texelc --check --reference m.onnx")
    assert "FAILED" in texelc("run m.texelc --reference other.onnx", status=1)
    texelc("run m.texelc --reference other.onnx --tolerance 0.1")


def test_the_error_is_relative_and_minds_nan():
    expected = np.array([100, np.nan, -np.inf])
    assert reference.relative_error(np.array([101, np.nan, -np.inf]), expected) == 0.01
    for wrong in ([100, 0, -np.inf], [np.nan, np.nan, -np.inf], [100, np.nan, np.inf], [100.0]):
        assert reference.relative_error(np.array(wrong), expected) == np.inf


def test_bench_prints_a_table_and_writes_a_trace(texelc, tmp_path):
    lines = texelc("bench m.texelc --runs 3 --trace trace.json").splitlines()
    assert lines[0].split() == ["kernel", "ms", "%", "GFLOP/s", "GB/s", "%", "of", "roofline", "ONNX", "nodes"]
    assert [(line.split()[0], line.split()[-1]) for line in lines[1:3]] == [("load", "/mul"), ("store", "/add")]
    assert "median of 3 runs" in lines[-1]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["nodes"] for each in events if each["ph"] == "X"] == [["/mul"], ["/add"]]


def test_progress_is_for_terminals(texelc, monkeypatch):
    assert "\r" not in texelc("bench m.texelc --runs 2")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "1/2 timing" in texelc("bench m.texelc --runs 2")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run absent.texelc", 1, "No such file"),
        ("run junk.texelc", 1, "not a texelc artifact"),
        ("run m.texelc -i junk.texelc", 1, "not a valid .npy"),
        ("run m.texelc -i absent.npy", 1, "No such file"),
        ("run m.texelc -i z=double.npy", 1, 'no input "z"'),
        ("run m.texelc -i double.npy", 1, "must be float32, not float64"),
        ("run m.texelc -i double.npy -i double.npy", 1, "more files than inputs"),
        ("run m.texelc -i double.npy --shape x=1x1x1x1", 1, "is given the shape"),
        ("run m.texelc --shape x=2x2", 1, "must have rank 4"),
        ("run m.texelc --shape x=1x1x1x1", 1, "x=[1, 2, 3, 4]"),
        ("run m.texelc --shape x=1x2x32768x32768", 1, "past the limit of 2147483647 elements"),
        ("run m.texelc --shape \x1b[2J=1", 1, 'no input "\\x1b[2J"'),
        ("run m.texelc --check", 1, "--reference"),
        ("run m.texelc --reference junk.texelc", 1, "cannot run the model"),
        ("run m.texelc --memory-budget 64MiB", 1, "--memory-budget cannot apply"),
        ("run m.texelc --device abacus", 1, "no OpenCL device matches"),
        ("run m.texelc -o absent/out.npz", 1, "cannot write"),
        ("compile m.texelc", 1, "compiled already"),
        ("compile m.onnx -o m.onnx", 1, "would replace the model"),
        ("run m.onnx --memory-budget lots", 2, "not a size"),
        ("run m.onnx --shape 1x3", 2, "not a name and a shape"),
        ("run m.onnx --layout x=diagonal", 2, "not a name and a layout"),
        ("", 2, "usage"),
    ],
)
def test_errors_are_one_message(texelc, tmp_path, line, status, message):
    (tmp_path / "junk.texelc").write_text("junk")
    np.save("double.npy", np.zeros(SHAPE))
    assert message in texelc(line, status)


def test_an_artifact_needs_none_of_the_compilers_dependencies(texelc):
    script = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "torch_mlir", "google"]))
from texelc.tools.cli import main
statuses = [main(line.split()) for line in ("devices", "run m.texelc", "bench m.texelc --runs 1")]
assert not [name for name in sys.modules if name.startswith(("texelc.compiler", "texelc.dialects"))]
assert [*statuses, main(["run", "m.onnx"])] == [0, 0, 0, 1]
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith("texelc: error: compiling needs the module")


def test_an_onnx_model_runs_with_open_sizes_of_one(texelc):
    assert '"x" is [n, 2, h, w]: using [1, 2, 1, 1]' in texelc("run m.onnx --check")
    assert "ms with transfers" in texelc("bench m.onnx --shape x=1x2x3x4 --memory-budget 1MiB --runs 1 --top 1")


def test_tune_takes_the_shapes_that_run_would(texelc, monkeypatch):
    asked = []
    result = dict.fromkeys(["problems", "trials", "failures", "default_us", "tuned_us"], 0)
    monkeypatch.setattr(tune, "tune", lambda *_, shapes, **__: asked.extend(shapes) or result)
    assert "using [1, 2, 1, 1]" in texelc("tune m.onnx")
    texelc("tune m.onnx --shape x=1x2x3x4 --shape x=2x2x1x5")
    assert asked == [{"x": (1, 2, 1, 1)}, {"x": SHAPE}, {"x": (2, 2, 1, 5)}]


def test_compile_takes_several_shapes_a_profile_and_a_layout(texelc):
    texelc("devices -o board.json")
    flags = "--target board.json --shape x=1x2x3x4 --shape x=2x2x1x5 --layout x=NHWC:0,2,0,0"
    assert texelc(f"compile m.onnx {flags}").startswith("m.texelc: ")
    inputs = [program.plan.inputs[0] for program in artifact.read("m.texelc").programs]
    assert [(port.shape, port.layout.strides[3]) for port in inputs] == [(SHAPE, 16), ((2, 2, 1, 5), 16)]
    texelc("run m.texelc --shape x=2x2x1x5 --reference m.onnx")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile m.onnx", "--shape"),
        ("compile absent.onnx", "absent.onnx"),
        ("run junk.onnx", "junk.onnx"),
        ("run m.onnx -o m.onnx", "would replace the model"),
        ("bench m.texelc --trace m.texelc", "would replace the model"),
        ("run m.onnx --target abacus", "mali-g610"),
    ],
)
def test_the_compilers_errors_are_one_message(texelc, tmp_path, line, message):
    (tmp_path / "junk.onnx").write_text("junk")
    assert message in texelc(line, status=1)
