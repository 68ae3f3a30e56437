"""Random numbers, sequences, transforms, regions and narrow types."""

import ml_dtypes
import numpy as np
import pytest
from support.onnx_graphs import check, graph, random, run, single

import texelc
from texelc.compiler.importer.lowering.scalars import as_scalar
from texelc.compiler.importer.ops.random import threefry

DRAWS = 100_000


def test_the_hash_is_threefry():
    """These numbers are from the test vectors of its authors."""
    counter, key = (
        [as_scalar(word, "uint32") for word in pair] for pair in ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344))
    )
    with np.errstate(over="ignore"):
        assert [int(word.raw) for word in threefry(counter, key)] == [0xC4923A9C, 0x483DF7A0]


def test_random_numbers_have_their_distributions_and_are_independent(device):
    body = f"""
        a = RandomNormal<shape = [{DRAWS}], mean = 3.0, scale = 2.0>()
        b = RandomUniformLike<low = -1.0, high = 5.0>(a)
        c = Bernoulli(p)
        d = Multinomial<sample_size = {DRAWS}>(logits)"""
    chances = np.float32([[0.1, 0, 0.6, 0.3]])
    source = graph(body, {}, "a b c d", p=np.full(DRAWS, 0.2, "f"), logits=np.log(chances + 1e-30))
    a, b, c, d = run(source, {}, device=device)
    assert [a.mean(), a.std(), (np.abs(a - 3) < 2).mean()] == pytest.approx([3, 2, 0.6827], abs=0.04)
    assert [b.min(), b.mean(), b.max(), c.mean()] == pytest.approx([-1, 2, 5, 0.2], abs=0.04)
    assert np.bincount(d[0]) / DRAWS == pytest.approx(chances[0], abs=0.01)
    assert np.abs(np.corrcoef([a, b, c, np.roll(a, 1)]) - np.eye(4)).max() < 0.02


@pytest.mark.parametrize("seed", [None, 1.5])
def test_each_run_draws_anew_and_a_seed_repeats_the_runs(device, seed):
    source, _ = single("RandomUniform", shape=[50], seed=seed)
    first, second = (
        [model.run({})["y0"] for _ in range(2)] for model in (texelc.compile(source, device) for _ in "ab")
    )
    assert (first[0] != first[1]).all()
    assert np.array_equal(first, second) == (seed is not None)


def test_sequences_and_optionals(device):
    body = """
        rows = SplitToSequence<keepdims = 0>(x)
        mapped = SequenceMap(rows) <body = each (float[4] row) => (float[4] out) { out = Tanh(row) }>
        fewer = SequenceErase(mapped, one)
        last = SequenceAt(rows, back)
        maybe = Optional(last)
        held = OptionalGetElement(maybe)
        more = SequenceInsert(fewer, held, one)
        count = SequenceLength(more)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(more)"""
    feeds = {"x": random(3, 4)}
    check(graph(body, feeds, "y count", one=1, back=-1), feeds, device=device)
    with pytest.raises(texelc.ModelError, match="gets a sequence"):
        texelc.compile(graph("rows = SplitToSequence(x) y = Neg(rows)", feeds), device)


@pytest.mark.parametrize(("count", "length"), [(7, 7), (400, 512), (3000, 2048), (6000, 6000), (1031, 1031)])
def test_fourier_transforms(device, count, length):
    x = random(2, count, 2)
    spectrum = np.fft.fft(x[..., 0].astype(float) + 1j * x[..., 1], length)
    check(*single("DFT", x, length), [np.stack([spectrum.real, spectrum.imag], -1).astype("f")], device=device)
    half = np.fft.rfft(x[..., 0].astype(float), length)
    parts = np.stack([half.real, half.imag], -1).astype("f")
    check(*single("DFT", x[..., :1], length, onesided=1), [parts], device=device)
    back = np.fft.irfft(half, length)[..., None].astype("f")
    check(*single("DFT", parts, length, onesided=1, inverse=1), [back], device=device)


def test_a_spectrogram(device):
    check(*single("STFT", random(2, 4000, 1), 160, np.hanning(400).astype("f")), tolerance=1e-4, device=device)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_determinants(device, size):
    x = random(5, size, size)
    x[0, 0, 0] = x[1, :, -1] = 0
    check(*single("Det", x), [np.linalg.det(x)], device=device)


@pytest.mark.parametrize("samples", [0, 2, 3])
@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
def test_roi_align(device, samples, transform):
    corners = random(6, 2) * 8 + 6
    regions = np.concatenate([corners, corners + np.abs(random(6, 2, seed=1)) * 12], 1)
    attributes = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": samples}
    operands = random(2, 5, 9, 11), regions, np.arange(6) % 2
    check(*single("RoiAlign", *operands, fed=3, coordinate_transformation_mode=transform, **attributes), device=device)


def test_a_deformable_convolution(device):
    operands = random(2, 4, 7, 6), random(6, 2, 3, 2), random(2, 24, 4, 5) * 2, random(6), random(2, 12, 4, 5)
    model, feeds = single("DeformConv", *operands, fed=3, group=2, offset_group=2, pads=[1, 0, 1, 0], strides=[2, 1])
    check(model, feeds, device=device)


def test_bfloat16_rounds_after_each_node(device, tmp_path):
    x = random(3, 50).astype(ml_dtypes.bfloat16)
    source = graph("square = Mul(x, x) y = Sub(square, c)", {"x": x}, c=x[0])
    texelc.compile(source, device).save(tmp_path / "m.texelc")
    y = texelc.load(tmp_path / "m.texelc", device).run({"x": x})["y"]
    assert y.dtype == x.dtype and (y == x * x - x[0]).all()


def test_four_bit_activations(device):
    body = "codes = QuantizeLinear(x, step, zero) moved = Transpose(codes) y = DequantizeLinear(moved, step, zero)"
    feeds = {"x": random(3, 5) * 3}
    source = graph(body, feeds, "moved y", step=np.float32(0.5), zero=np.array(1, ml_dtypes.int4))
    moved, y = run(source, feeds, device=device)
    levels = np.clip(np.rint(feeds["x"].T * 2) + 1, -8, 7)
    assert moved.dtype == ml_dtypes.int4 and (moved.astype("f") == levels).all() and (y == (levels - 1) / 2).all()
