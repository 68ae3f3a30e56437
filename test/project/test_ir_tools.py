"""`texelc-opt` and `texelc-translate`, and the rule that the module is all that one pass hands to the next."""

import io
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import onnx
import pytest
from support.classifier import classifier

import texelc
from texelc.compiler.driver import Compiler
from texelc.compiler.pipeline import PIPELINE
from texelc.compiler.settings import targets
from texelc.compiler.tuning.records import Record, Records
from texelc.runtime.format.files import artifact
from texelc.tools import opt, translate

V1 = Path(__file__).parents[1] / "compatibility/v1"
SHAPE = "--shape=input=1x3x64x64"
SOFTMAX = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "nn.softmax"(%x) {axis = 0, log = 0} : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
"""
INVALID = SOFTMAX.replace("axis = 0", "axis = 7")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")


@pytest.fixture
def call(capsys, monkeypatch):
    """Runs a tool in this process. Returns its status, output and errors."""

    def call(tool, *arguments, given=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(given.encode())))
        return tool.main(arguments), *capsys.readouterr()

    return call


def in_a_process(tool, *arguments, given=""):
    done = subprocess.run(
        [sys.executable, "-m", tool.__name__, *arguments], input=given, capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


@contextmanager
def moved_away(file):
    """The passes must need nothing but the module."""
    hidden = file and Path(file).rename("hidden")
    yield
    if hidden:
        hidden.rename(file)


def assert_same_as_compile(call, options):
    def output_of(*arguments, given=""):
        status, output, errors = call(*arguments, given=given)
        assert status == 0, errors
        return output

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    text = output_of(translate, "--import-onnx", "model.onnx", "--weights=weights.npz", SHAPE, *flags)
    with moved_away(options.get("tuning")):
        for step in PIPELINE:
            text = output_of(opt, f"--pass-pipeline={step.name}", given=text)
    output_of(translate, "--emit-artifact", "--weights=weights.npz", "-o", "stepwise.texelc", given=text)
    texelc.compile("model.onnx", shapes={"input": (1, 3, 64, 64)}, **options).save("direct.texelc")
    assert Path("stepwise.texelc").read_bytes() == Path("direct.texelc").read_bytes()
    (direct,) = artifact.read("direct.texelc").programs
    printed = output_of(translate, "--emit-opencl", given=text)
    for source in sorted({each.source for each in direct.plan.kernels}, key=len, reverse=True):
        assert source in printed
        printed = printed.replace(source, "")
    assert not printed.strip()


@pytest.mark.slow
def test_one_process_for_each_pass_gives_what_compile_does():
    assert_same_as_compile(in_a_process, {"target": "cpu"})


@pytest.mark.parametrize(
    "options",
    [
        {"target": "adreno-650", "precision": "fp16"},
        {"target": "desktop-gpu", "memory": "texture"},
        {"target": "cpu", "optimize": "size", "weight_budget": 32500},
        {"target": "mali-g610", "memory_budget": 60000},
        {"target": str(V1 / "nvidia.json"), "precision": "fp16"},
    ],
    ids=lambda options: Path(options["target"]).name,
)
def test_text_between_passes_loses_nothing(call, options):
    assert_same_as_compile(call, options)


def test_the_module_carries_its_tuning_records(call):
    shapes, target = {"input": (1, 3, 64, 64)}, targets.resolve("cpu")
    task = next(each for each in Compiler("model.onnx", target).tasks([shapes], {}) if "direct" in each.problem.family)
    config = {"schedule": "direct", "vector": 2, "rows": 3}
    Records([Record(target.name, target.driver, task.problem, config, 1.0)]).write("model.tuning")
    assert_same_as_compile(call, {"target": "cpu", "tuning": "model.tuning"})
    assert "vec_type_hint(float2)" in artifact.read("direct.texelc").programs[0].plan.kernels[0].source


def test_passes_run_in_the_order_given_and_mix_with_upstream_ones(call):
    pipeline = "--pass-pipeline=builtin.module(func.func(cse),canonicalize{max-iterations=2},fuse)"
    flags = ("--symbol-dce", pipeline, "--regions", "--mlir-timing", "--mlir-print-ir-after-all")
    status, output, errors = call(opt, *flags, given=SOFTMAX)
    dumps = [line.split()[5] for line in errors.splitlines() if "IR Dump After" in line]
    names = ["symbol-dce", "func.func(cse)", "canonicalize{max-iterations=2}", "pack-operands", "store-operands"]
    names += ["fuse", "form-regions", "fuse-layers", "inline-regions"]
    assert status == 0 and "texelc.region = 0" in output and "loc(" in output
    assert dumps == names
    assert [line.split()[-1] for line in errors.splitlines()[-len(names) - 1 :]] == [*names, "Total"]


@pytest.mark.parametrize(
    ("tool", "arguments", "given", "message"),
    [
        (opt, ["missing.mlir"], "", 'cannot read "missing.mlir": No such file'),
        (opt, ["model.onnx"], "", "is not MLIR text"),
        (opt, ["--no-such-pass"], SOFTMAX, 'cannot run "no-such-pass"'),
        (opt, ["--pass-pipeline=func.func(cse"], SOFTMAX, "brackets"),
        (opt, [], "\nfunc.func @main(", "<stdin>:2: error: "),
        (opt, [], '"no.such"() : () -> ()', "<stdin>:1: error: "),
        (opt, ["--split-input-file"], f"{SOFTMAX}// -----\n{INVALID}", "<stdin>:7: error: 'nn.softmax' op has no axis"),
        (opt, ["--fuse"], "", "has no function @main"),
        (opt, ["--fuse", "--build-kernels"], SOFTMAX, "error: "),
        (opt, ["--verify-diagnostics"], INVALID, "<stdin>:2: error: unexpected error: "),
        (opt, ["--verify-diagnostics"], f"// expected-remark @+2 {{{{no}}}}\n{SOFTMAX}", '"no" was not produced'),
        (opt, ["--verify-diagnostics"], f"// expected-error @below {{{{axis}}}}\n{INVALID}", "was not produced"),
        (translate, ["--import-onnx", "model.onnx"], "", "give its shape"),
        (translate, ["--import-onnx"], "not a model", "is not an ONNX model"),
        (translate, ["--emit-opencl"], SOFTMAX, "has no kernels"),
        (translate, ["--emit-opencl"], INVALID, "<stdin>:2: error: "),
        (translate, ["--emit-opencl", "--precision=fp16"], SOFTMAX, "give them with --import-onnx"),
        (translate, ["--emit-artifact"], SOFTMAX, "run the rest of the pipeline first"),
    ],
)
def test_a_failure_is_a_message_and_writes_nothing(call, tool, arguments, given, message):
    status, _, errors = call(tool, *arguments, "-o", "result", given=given)
    assert status == 1 and message in errors and "Traceback" not in errors
    assert not Path("result").exists()


def test_an_artifact_needs_the_weights(call):
    _, text, _ = call(translate, "--import-onnx", "model.onnx", SHAPE)
    _, text, _ = call(opt, "--all", given=text)
    status, _, errors = call(translate, "--emit-artifact", "-o", "result", given=text)
    assert status == 1 and "--weights" in errors and not Path("result").exists()
