"""Frames become a model's input on the device, as OpenCV would make it on the host."""

import ctypes

import checks
import cv2
import numpy as np
import onnx
import pyopencl.array as cla
import pytest
from PIL import Image
from support import exported
from support.classifier import classifier
from support.frames import expected_input, noise_frame
from support.onnx_graphs import parsed, random, reference

import texelc
from texelc import Picture
from texelc.tools import opt, translate
from texelc.tools.cli import main


def passing_on(shape="1, 3, 40, 56", dtype="float"):
    return parsed(f"g ({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")


def codes_off(model, frame, picture, size=None, input_size=(40, 56)):
    """The largest difference from OpenCV, in steps of 1/255."""
    (actual,) = model.run({"x": frame})["y"]
    return 255 * np.abs(actual - expected_input(frame, picture, size or picture.size, input_size)).max()


@pytest.mark.parametrize(
    ("format", "fit", "size"),
    [
        ("NV12", "letterbox", (108, 192)),
        ("NV12", "stretch", (40, 56)),
        ("NV21", "crop", (90, 62)),
        ("NV21", "letterbox", (14, 6)),
        ("RGB", "letterbox", (101, 33)),
        ("BGR", "crop", (17, 99)),
        ("RGBA", "stretch", (75, 31)),
    ],
)
def test_pixels_agree_with_opencv(each_device, format, fit, size):
    picture = Picture(format, size, fit)
    model = texelc.compile(passing_on(), each_device, pictures={"x": picture})
    assert codes_off(model, noise_frame(picture), picture) <= 2
    assert model.stats()["launches"] == 1


@pytest.mark.parametrize("options", [{"stride": 256, "luma_rows": 112}, {"format": "BGR", "stride": 581}, {"fill": 0}])
def test_padding_is_never_read(device, options):
    picture = Picture(**{"format": "NV12", "size": (108, 192), "fit": "letterbox"} | options)
    model = texelc.compile(passing_on(), device, "mali-g52", pictures={"x": picture})
    assert codes_off(model, noise_frame(picture), picture) <= 2


def test_the_full_range_agrees_with_pillow(device):
    picture = Picture("NV12", (40, 56), full_range=True)
    frame = noise_frame(picture)
    chroma = frame[40:].reshape(20, 28, 2).repeat(2, 0).repeat(2, 1)
    expected = Image.frombytes("YCbCr", (56, 40), np.dstack([frame[:40], chroma]).tobytes()).convert("RGB")
    (actual,) = texelc.compile(passing_on(), device, pictures={"x": picture}).run({"x": frame})["y"]
    assert np.abs(255 * actual.transpose(1, 2, 0) - np.asarray(expected)).max() <= 2


@pytest.mark.parametrize(("codes", "colour"), [((63, 102, 240), (255, 0, 0)), ((173, 42, 26), (0, 255, 0))])
def test_the_colour_bars_of_bt709(device, codes, colour):
    frame = np.uint8([[codes[0]] * 2, [codes[0]] * 2, codes[1:]])
    model = texelc.compile(passing_on("1, 3, 2, 2"), device, pictures={"x": Picture("NV12", (2, 2), matrix="bt709")})
    np.testing.assert_allclose(255 * model.run({"x": frame})["y"][0, :, 0, 0], colour, atol=2)


def test_mean_std_order_and_channels_last(device):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    picture = Picture("NV12", (108, 192), "letterbox", mean, std, order="BGR")
    frame, model = noise_frame(picture), texelc.compile(passing_on("40, 56, 3"), device, pictures={"x": picture})
    restored = model.run({"x": frame})["y"][..., ::-1] * std + mean
    assert 255 * np.abs(restored.transpose(2, 0, 1) - expected_input(frame, picture, (108, 192), (40, 56))).max() <= 2


def test_a_model_of_bytes_gets_whole_codes(device):
    picture = Picture("NV12", (108, 192))
    frame, model = noise_frame(picture), texelc.compile(passing_on(dtype="uint8"), device, pictures={"x": picture})
    (actual,) = model.run({"x": frame})["y"]
    assert actual.dtype == np.uint8
    assert np.abs(actual - np.rint(255 * expected_input(frame, picture, (108, 192), (40, 56)))).max() <= 2


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
def test_one_plan_serves_a_range_of_frames_also_from_an_artifact_and_from_c(device, tmp_path, fit):
    picture = Picture("NV12", (range(20, 301), range(20, 401)), fit)
    texelc.compile(passing_on(), device, pictures={"x": picture}).save(tmp_path / "m.texelc")
    model = texelc.load(tmp_path / "m.texelc", device)
    in_c = exported.Exported(exported.build(model, tmp_path), device)
    for size in (20, 400), (300, 22), (126, 214), (40, 56):
        frame = noise_frame(Picture("NV12", size))
        assert codes_off(model, frame, picture, size) <= 2
        exported.assert_same_bits(in_c.run({"x": frame}), model.run({"x": frame}))
        box = np.float32([3, 5, 50, 31])
        expected = model.pictures["x"].to_frame(box, size)
        in_c.call("to_frame", 0, ctypes.c_void_p(box.ctypes.data), ctypes.c_size_t(2))
        np.testing.assert_array_equal(box, expected)


def test_frames_of_any_size_are_compiled_for_as_they_come(device):
    picture = Picture("NV12", fit="letterbox")
    model = texelc.compile(passing_on("n, 3, h, w"), device, shapes={"x": (1, 3, 40, 56)}, pictures={"x": picture})
    for size in (20, 40), (64, 22), (126, 214), (128, 30):
        assert codes_off(model, noise_frame(Picture("NV12", size)), picture, size) <= 2
    assert model.stats()["ranges"]
    for shape in (31, 40), (30, 41), (0, 40):
        with pytest.raises(texelc.InputError, match="no NV12 frame"):
            model.run({"x": np.zeros(shape, np.uint8)})


def test_a_model_of_open_size_takes_the_frame_at_its_own(device):
    picture = Picture("RGB", (range(5, 99), range(5, 99)), "letterbox")
    model = texelc.compile(passing_on("n, 3, h, w"), device, pictures={"x": picture})
    frame = noise_frame(Picture("RGB", (37, 90)))
    assert codes_off(model, frame, picture, (37, 90), (37, 90)) < 0.01


def test_a_range_of_batches_in_bound_memory(device):
    picture, shapes = Picture("NV12", (108, 192), "crop"), {"input": (range(1, 5), 3, 40, 56)}
    model = texelc.compile(classifier(), device, shapes=shapes, pictures={"input": picture}, precision="fp16")
    frames = np.stack([noise_frame(picture, seed=seed) // (seed + 1) for seed in range(3)])
    inputs = np.stack([expected_input(each, picture, (108, 192), (40, 56)) for each in frames])
    scores = cla.empty(model.queue, (3, 1000), np.float32)
    model.bind({"input": cla.to_device(model.queue, frames)}, {"output": scores}).run().wait()
    assert (
        checks.relative_error([scores.get()], reference(classifier(), {"input": inputs})) <= checks.TOLERANCES["fp16"]
    )


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
def test_a_box_maps_back_to_where_it_was(device, fit):
    frame = np.zeros((400, 1000, 3), np.uint8)
    frame[150:300, 400:600] = 255
    model = texelc.compile(
        passing_on("1, 3, 160, 200"), device, pictures={"x": Picture("RGB", (400, 1000), fit, fill=0)}
    )
    rows, columns = np.nonzero(model.run({"x": frame})["y"][0, 0] > 0.5)
    box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(model.pictures["x"].to_frame([box]), [[400, 150, 600, 300]], atol=0.01)


SMALL = Picture("NV12", (108, 192), "letterbox")
TENSOR = "float[1, 3, 40, 56]"
DIFFERENCE = parsed(f"""g ({TENSOR} x, {TENSOR} past) => ({TENSOR} y, {TENSOR} present) {{
    y = Sub(x, past) present = Identity(x) }}""")


def converted(frame):
    return expected_input(frame, SMALL, SMALL.size, (40, 56))[None]


def test_a_frame_decides_a_branch_also_in_c(device, tmp_path):
    source = parsed(
        f"""g ({TENSOR} x) => ({TENSOR} y) {{
            mean = ReduceMean<keepdims = 0>(x) is_bright = Greater(mean, level)
            y = If(is_bright) <then_branch = a () => ({TENSOR} p) {{ p = Neg(x) }},
                               else_branch = b () => ({TENSOR} q) {{ q = Identity(x) }}> }}""",
        level=np.float32(0.35),
    )
    model = texelc.compile(source, device, pictures={"x": SMALL})
    in_c = exported.Exported(exported.build(model, tmp_path), device)
    for frame, sign in (noise_frame(SMALL), -1), (noise_frame(SMALL) // 8, 1):
        outputs = model.run({"x": frame})
        assert 255 * np.abs(outputs["y"] - sign * converted(frame)).max() <= 2
        exported.assert_same_bits(in_c.run({"x": frame}), outputs)


def test_a_state_keeps_the_last_frame(device):
    model = texelc.compile(DIFFERENCE, device, pictures={"x": SMALL}, state={"past": "present"})
    state, frame = model.new_state(), noise_frame(SMALL)
    assert 255 * np.abs(model.run({"x": frame}, state)["y"] - converted(frame)).max() <= 2
    assert not model.run({"x": frame}, state)["y"].any()


def test_under_a_budget_a_frame_is_converted_in_stripes(device):
    text = "g (float[1, 3, 200, 200] x) => (float[1, 4, 50, 50] y) { y = Conv<strides = [4, 4]>(x, w) }"
    source, feeds = parsed(text, w=random(4, 3, 4, 4)), {"x": noise_frame(SMALL)}
    whole, striped = (texelc.compile(source, device, pictures={"x": SMALL}, memory_budget=n) for n in (None, 200 << 10))
    assert striped.stats()["activation_bytes"] <= 200 << 10 < whole.stats()["activation_bytes"]
    np.testing.assert_allclose(striped.run(feeds)["y"], whole.run(feeds)["y"], atol=1e-4)


def test_the_ir_tools_keep_a_picture(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(passing_on(), "m.onnx")
    flags = ["--picture", "x=NV12:20..108x20..192:letterbox", "--weights", "w.npz"]
    assert translate.main(["--import-onnx", "m.onnx", *flags, "-o", "a.mlir"]) == 0
    assert opt.main(["a.mlir", "--all", "-o", "b.mlir"]) == 0
    assert translate.main(["--emit-artifact", "b.mlir", "--weights", "w.npz", "-o", "m.texelc"]) == 0
    model = texelc.load("m.texelc", device)
    assert codes_off(model, noise_frame(SMALL), SMALL) <= 2 and model.pictures["x"].fit == "letterbox"


def test_the_plan_cache_tells_pictures_apart(device, plan_cache):
    for fit in "crop", "letterbox", "crop":
        picture = Picture("RGB", (30, 99), fit)
        model = texelc.compile(passing_on(), device, pictures={"x": picture})
        assert codes_off(model, noise_frame(picture), picture) <= 2 and model.pictures["x"].fit == fit


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "YUYV"}, "choose from NV12"),
        ({"fit": "pad"}, "choose from stretch"),
        ({"size": (11, 20)}, "are even"),
        ({"size": (0, 20)}, "from 1 to"),
        ({"size": 20}, "a height and a width"),
        ({"std": (1, 0, 1)}, "cannot be 0"),
        ({"mean": (1, 2)}, "one number or three"),
        ({"stride": 19}, "at least 20"),
        ({"size": (None, None), "stride": 64}, "needs a fixed size"),
        ({"format": "RGB", "luma_rows": 16}, "one plane"),
    ],
)
def test_a_picture_that_cannot_be_is_refused(arguments, message):
    with pytest.raises(texelc.OptionError, match=message):
        Picture(**{"format": "NV12", "size": (10, 20)} | arguments)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (passing_on("1, 1, 8, 8"), {}, "3 channels"),
        (passing_on("8, 3"), {}, "3 channels"),
        (passing_on(dtype="int32"), {}, "needs floats"),
        (passing_on(), {"shapes": {"x": (1, 3, 8, 8)}}, "cannot feed it"),
        (passing_on("1, 3, h, w"), {"shapes": {"x": (1, 3, range(8, 99), 8)}}, "sizes of the frames go in the Picture"),
        (passing_on(), {"pictures": {"z": Picture("RGB")}}, 'no input "z"'),
        (DIFFERENCE, {"pictures": {"past": SMALL}, "state": {"past": "present"}}, '"past" is state'),
        (passing_on(), {"pictures": {"x": "NV12"}}, "dict of texelc.Picture"),
    ],
)
def test_an_input_that_cannot_take_one_is_refused(source, options, message):
    with pytest.raises(texelc.Error, match=message):
        texelc.compile(source, target="cpu", **{"pictures": {"x": Picture("NV12", (10, 20))}} | options)


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(passing_on("n, 3, h, w"), "m.onnx")
    smooth = cv2.resize(noise_frame(Picture("RGB", (2, 3))), (192, 108))
    Image.fromarray(smooth).save("photo.png")
    flags = ["--shape", "x=1x3x54x96", "--picture", "x=NV21:108x192:letterbox:stride=200:matrix=bt709", "--std", "0.5"]
    assert main(["compile", "m.onnx", *flags]) == main(["run", "m.texelc", "-i", "photo.png", "-o", "y.npy"]) == 0
    assert np.abs(255 / 2 * np.load("y.npy")[0].transpose(1, 2, 0) - cv2.resize(smooth, (96, 54))).max() <= 2
    assert main(["report", "m.onnx", *flags, "-o", "report.html"]) == 0
    assert main(["run", "m.onnx", *flags, "--check"]) == main(["compare", "m.onnx", *flags]) == 1
    assert capsys.readouterr().err.count("--picture") == 2
