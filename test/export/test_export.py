"""A model that is exported as C gives the bits that Python gives, and a clear status for whatever goes wrong."""

import ctypes
import os
import random
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pyopencl as cl
import pytest
from support import drivers, exported
from support.classifier import classifier
from support.exported import STRICT, Exported, Failure, assert_same_bits, build
from support.generator.trial import Trial
from support.onnx_graphs import graph, parsed
from support.onnx_graphs import random as noise

import texelc
from texelc.runtime.opencl import description, images
from texelc.tools.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "c"
FEEDS = {"x": noise(1, 4, 24, 20)}
LAYERS = graph(
    """a = Conv<pads = [1, 1, 1, 1]>(x, first) b = Relu(a) c = Conv<pads = [1, 1, 1, 1]>(b, second)
       d = Tanh(c) e = Conv<pads = [1, 1, 1, 1]>(d, third) y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e)""",
    FEEDS,
    first=noise(32, 4, 3, 3),
    second=noise(32, 32, 3, 3) / 9,
    third=noise(32, 32, 3, 3, seed=1),
)
OPEN = parsed(
    """g (float[n, 6] x, float[1] least) => (float[?, 6] y, float[?] peaks) {
        best = ReduceMax<keepdims = 0>(x, one)
        passes = Greater(best, least)
        kept = Compress<axis = 0>(x, passes)
        count = Shape<end = 1>(kept)
        y, peaks = Loop(count, , kept) <
          body = turn (int64 i, bool go, float[?, 6] a) => (bool on, float[?, 6] b, float p) {
            on = Identity(go) mixed = MatMul(a, w) b = Softmax(mixed) p = ReduceMax<keepdims = 0>(mixed)
        }>
    }""",
    one=[1],
    w=noise(6, 6),
)


@pytest.fixture(scope="module")
def layers(device, tmp_path_factory):
    return build(texelc.compile(LAYERS, device), tmp_path_factory.mktemp("layers"))


@pytest.mark.parametrize(
    "options",
    [{}, {"memory": "texture"}, {"memory_budget": 90_000}, {"weight_budget": 60_000}, {"precision": "fp16"}],
    ids=str,
)
def test_the_same_bits(each_device, options, tmp_path):
    model = texelc.compile(LAYERS, each_device, **options)
    place = build(model, tmp_path)
    for _ in "from source", "from the cache":
        assert_same_bits(Exported(place, each_device).run(FEEDS), model.run(FEEDS))
    assert len(list(place.glob("*.bin"))) == model.stats()["kernels"]


def test_ranges_computed_sizes_and_loops(device, tmp_path):
    model = texelc.compile(OPEN, device, shapes={"x": (range(1, 3001), 6)})
    program = Exported(build(model, tmp_path), device)
    assert program.describe("output", 0).shape[:2] == [-1, 6]
    for rows, least in (5, 0), (1, 9), (3000, 3), (40, -9):
        feeds = {"x": noise(rows, 6), "least": np.float32([least])}
        assert_same_bits(program.run(feeds), model.run(feeds))
    with pytest.raises(Failure, match=r"3001x6, 1, but for x=.*3000") as failure:
        program.run(feeds | {"x": noise(3001, 6)})
    assert failure.value.status == exported.OUT_OF_RANGE
    assert_same_bits(program.run(feeds), model.run(feeds))


def test_state(device, tmp_path):
    source = parsed(
        """g (float[1, 2, n, 8] x, float[1, 2, p, 8] past, float[8] h) => (y, float[1, 2, q, 8] present, float[8] hn) {
            present = Concat<axis = 2>(past, x)
            total = ReduceSum<keepdims = 0>(present, axes)
            hn = Add(h, total)
            y = Mul(x, hn)
        }""",
        axes=[0, 1, 2],
    )
    shapes = {"x": (1, 2, range(1, 200), 8), "past": (1, 2, range(0, 500), 8)}
    model = texelc.compile(source, device, shapes=shapes, state={"past": "present", "h": "hn"})
    program, own = Exported(build(model, tmp_path), device), model.new_state()
    state, library = program.new_state(), program.library
    for _ in range(2):
        for rows in 5, 1, 199, 199, 150:
            feeds = {"x": noise(1, 2, rows, 8)}
            assert_same_bits(program.run(feeds, state), model.run(feeds, state=own))
        with pytest.raises(Failure, match="after 554 rows"):
            program.run(feeds, state)
        assert library.m_truncate_state(state, ctypes.c_int64(3)) == exported.BAD_ARGUMENT
        own.reset()
        assert (library.m_reset_state(state), library.m_state_rows(state)) == (0, 0)
    library.m_destroy_state(state)
    with pytest.raises(Failure, match="needs a state"):
        program.run(feeds)


def test_bound_images_and_buffers_with_events(device, tmp_path):
    model = texelc.compile(LAYERS, device, layouts={"x": texelc.Texture()})
    program, expected = Exported(build(model, tmp_path), device), model.run(FEEDS)["y"]
    context = program.queue.context
    picture = images.create(context, images.image_for(FEEDS["x"].shape, "float32"))
    images.write(program.queue, picture, FEEDS["x"])
    result, gate = cl.Buffer(context, cl.mem_flags.READ_WRITE, expected.nbytes), cl.UserEvent(context)
    done = program.enqueue([picture], [result], gate)
    assert done.command_execution_status != cl.command_execution_status.COMPLETE
    gate.set_status(cl.command_execution_status.COMPLETE)
    cl.enqueue_copy(program.queue, actual := np.empty_like(expected), result, wait_for=[done])
    np.testing.assert_array_equal(actual, expected)
    with pytest.raises(Failure, match='"x" needs an RGBA image'):
        program.enqueue([result], [result], gate)
    with pytest.raises(Failure, match=f'"y" needs {expected.nbytes} bytes'):
        program.enqueue([picture], [cl.Buffer(context, cl.mem_flags.READ_WRITE, 16)], gate)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 300))])
def test_generated_graphs(device, seed, tmp_path):
    trial = Trial.draw(random.Random(seed), 4000)
    model, _ = replace(trial, settings=replace(trial.settings, layouts={})).compile(device)
    expected = model.run(trial.graph.feeds)
    assert_same_bits(Exported(build(model, tmp_path), device).run(trial.graph.feeds), expected)


def test_weights_from_memory_and_a_damaged_cache(device, layers):
    expected, data = Exported(layers, device).run(FEEDS), (layers / "m.weights").read_bytes()
    for entry in layers.glob("*.bin"):
        entry.write_bytes(entry.read_bytes()[::-1])
    program = Exported(layers, device=device.platform.name, weights_path=None, weights=data, weights_size=len(data))
    assert_same_bits(program.run(FEEDS), expected)


def test_streamed_weights_do_not_follow_their_file(device, tmp_path):
    model = Exported(build(texelc.compile(LAYERS, device, weight_budget=60_000), tmp_path), device)
    before = model.run(FEEDS)
    with (tmp_path / "m.weights").open("r+b") as file:
        file.write(bytes((tmp_path / "m.weights").stat().st_size))
    np.testing.assert_equal(model.run(FEEDS), before)


def test_each_fault_has_its_status(device, layers, tmp_path):
    data = (layers / "m.weights").read_bytes()
    (short := tmp_path / "short").write_bytes(data[:-128])
    middle = next(at for at in range(0, len(data), 16) if data[at : at + 8] != data[at + 8 : at + 16])
    word = data[middle : middle + 8]
    (swapped := tmp_path / "swapped").write_bytes(
        data[:middle] + data[middle + 8 : middle + 16] + word + data[middle + 16 :]
    )
    for options, status, message in (
        ({"driver": "/nowhere/libOpenCL.so"}, exported.NO_DRIVER, "cannot open the OpenCL driver"),
        ({"driver": "libm.so.6"}, exported.NO_DRIVER, "lacks clGetPlatformIDs"),
        ({"device": "no such maker"}, exported.NO_DRIVER, "no device that matches"),
        ({"weights_path": str(short)}, exported.BAD_WEIGHTS, f"needs {len(data)}"),
        ({"weights_path": str(swapped)}, exported.BAD_WEIGHTS, "damaged"),
        ({"weights_path": str(tmp_path / "none")}, exported.BAD_WEIGHTS, "No such file"),
    ):
        with pytest.raises(Failure, match=message) as failure:
            Exported(layers, device, **options)
        assert failure.value.status == status
    with pytest.raises(Failure, match="takes 7680 bytes, and is given 3840"):
        Exported(layers, device).run({"x": FEEDS["x"].astype("float16")})


def test_a_device_that_lacks_something(device, tmp_path):
    target = replace(description.describe(device), kind="desktop", features=("ptx_chains",), launch_us=1000)
    if "ptx_chains" in description.describe(device).features:
        pytest.skip("the device has the feature")
    with pytest.raises(Failure, match='lacks the feature "ptx_') as failure:
        Exported(build(texelc.compile(LAYERS, target=target), tmp_path), device)
    assert failure.value.status == exported.UNSUPPORTED


def test_hostile_names_stay_text(device, tmp_path):
    names = ['"); abort(); /* ??/\n#error \\', "*/ %s%n NAME @COUNTS@ \N{SNOWMAN}"]
    source = graph("y = Neg(x)", {"x": noise(3)})
    source.graph.input[0].name = source.graph.node[0].input[0] = names[0]
    source.graph.output[0].name = source.graph.node[0].output[0] = source.graph.node[0].name = names[1]
    results = Exported(build(texelc.compile(source, device), tmp_path), device).run({names[0]: noise(3)})
    assert_same_bits(results, {names[1]: -noise(3)})


def test_a_python_op_is_refused_by_name(device, tmp_path):
    source, op = graph("[mine] y = acme.Blur(x)", {"x": noise(3)}), texelc.PythonOp("Blur", np.negative, domain="acme")
    with pytest.raises(texelc.ArtifactError, match='computes "mine"'):
        build(texelc.compile(source, device, custom_ops=[op]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("compiler", ["gcc -std=c99", "g++ -x c++", "clang -std=c99", "clang++ -x c++"])
def test_two_models_build_without_warnings_into_one_library(device, layers, compiler, tmp_path):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"{compiler} is not installed")
    texelc.compile(OPEN, device, shapes={"x": (range(1, 30), 6)}).save(tmp_path / "2 Open.texelc")
    assert main(["export", str(tmp_path / "2 Open.texelc"), "-o", str(tmp_path)]) == 0
    sources = layers / "m.c", tmp_path / "model_2_open.c"
    subprocess.run(
        [*compiler.split(), "-O2", *STRICT, "-shared", "-fPIC", *sources, "-o", tmp_path / "both.so"], check=True
    )


def test_the_example_builds_with_cmake_and_is_clean_under_sanitizers(tmp_path):
    pocl = drivers.find("pocl")
    onnx.save(classifier(), tmp_path / "model.onnx")
    flags = ["--shape", "input=1x3x32x32", "--device", "Portable", "--name", "net", "-o", str(tmp_path / "net")]
    assert main(["export", str(tmp_path / "model.onnx"), *flags]) == 0
    sanitize = "-DCMAKE_C_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all -g"
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", tmp_path, f"-DEXPORTED={tmp_path / 'net'}", sanitize], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    (x := noise(1, 3, 32, 32)).tofile(tmp_path / "x")
    (tmp_path / "known").write_text("leak:libpocl\nleak:libLLVM\nleak:libclang\nleak:libOpenCL\nleak:libhwloc\n")
    libraries = [each for each in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if "intelocl" not in each]
    environment = {name: each for name, each in os.environ.items() if name != "OCL_ICD_FILENAMES"}
    environment |= {"OCL_ICD_FILENAMES": os.pathsep.join(libraries)} if any(libraries) else {}
    environment |= {"OPENCL_DRIVER": exported.loader(), "OPENCL_DEVICE": "portable"}
    environment |= {"LSAN_OPTIONS": f"suppressions={tmp_path / 'known'}"}
    for _ in "from source", "from the cache":
        subprocess.run(["./run", "net/net.weights", ".", "x", "y"], cwd=tmp_path, env=environment, check=True)
    (expected,) = texelc.compile(classifier(), pocl).run({"input": x}).values()
    assert (tmp_path / "y").read_bytes() == expected.tobytes()
