import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from support import plans
from support.counting import counting

import texelc
from texelc.plans import catalogue
from texelc.plans.catalogue import Catalogue
from texelc.runtime.format.plan import Port, Weight
from texelc.runtime.format.request import NeedsValue
from texelc.runtime.format.signature import Declared, Signature

SHAPE = (2, 3, 4, 5)


def check(model, shape, seed=0):
    x = plans.sample(shape, seed)
    np.testing.assert_array_equal(model.run({"x": x})["y"], plans.expected(x))


def test_a_warm_run_only_transfers_and_launches(each_device):
    model, _ = plans.dynamic_model(each_device)
    check(model, SHAPE)
    with counting() as calls:
        check(model, SHAPE, seed=1)
    assert calls.launches == ["load", "store"]
    assert len(calls.transfers) == 2
    assert (calls.allocations, calls.views, calls.builds, calls.arguments) == ([], 0, 0, 0)


def test_the_caller_owns_the_results(device):
    model, _ = plans.dynamic_model(device)
    x = plans.sample(SHAPE)
    first = model.run({"x": x})["y"]
    model.run({"x": -x})
    np.testing.assert_array_equal(first, plans.expected(x))


def test_feeds_may_be_strided_read_only_or_lists(device):
    model, _ = plans.dynamic_model(device)
    x = plans.sample(SHAPE)
    for feed in (x.T, x[:, ::-1], np.broadcast_to(x[:1], SHAPE), x.tolist()):
        np.testing.assert_array_equal(model.run({"x": feed})["y"], plans.expected(np.array(feed)))


def test_stats_agree_with_the_allocations(device):
    model, _ = plans.dynamic_model(device)
    with counting() as calls:
        check(model, SHAPE)
    stats = model.stats()
    assert stats["launches"] == len(calls.launches) == 2
    assert stats["weight_bytes"] == calls.allocated(constant=True) == 32
    assert stats["activation_bytes"] == calls.allocated(constant=False) - 2 * 480 == 1024 + 480


def test_specialisations_share_weights_and_the_arena(device):
    model, requests = plans.dynamic_model(device)
    check(model, (1, 2, 3, 4))
    with counting() as growing:
        check(model, (1, 2, 30, 40))
    assert sorted(each.size for each in growing.allocations) == [9600, 9600, 1024 + 9600]
    with counting() as smaller:
        check(model, (1, 2, 3, 5))
    assert [each.size for each in smaller.allocations] == [120, 120]
    with counting() as again:
        check(model, (1, 2, 3, 4))
    assert (again.allocations, again.views, len(requests)) == ([], 0, 3)
    assert model.stats()["inputs"] == {"x": (1, 2, 3, 4)}


def test_the_least_recently_used_specialisation_goes_first(device, monkeypatch):
    monkeypatch.setattr(catalogue, "CAPACITY", 2)
    model, requests = plans.dynamic_model(device)
    model.specialise({"x": plans.sample((1, 1, 1, 9))})
    for width in (1, 2, 1, 3, 1, 2, 9):
        check(model, (1, 1, 1, width))
    assert [request.shapes["x"][3] for request in requests] == [9, 1, 2, 3, 2]


def test_a_weight_is_freed_with_its_last_user(device, monkeypatch):
    class Repacking(plans.ScaleAndShift):
        def specialise(self, request, progress=None):
            program = super().specialise(request)
            key = str(request.shapes["x"][3])
            load, store = program.plan.steps
            load = replace(load, arguments=(load.arguments[0], Weight(key, 32), *load.arguments[2:]))
            return replace(program, plan=replace(program.plan, steps=(load, store)), weights={key: plans.SCALE.copy})

    monkeypatch.setattr(catalogue, "CAPACITY", 1)
    model = texelc.Model(Catalogue(plans.SIGNATURE, Repacking()), device)
    with counting() as calls:
        for width in (1, 2, 1):
            check(model, (1, 1, 1, width))
    assert calls.allocated(constant=True) == 3 * 32


def test_empty_tensors_launch_nothing(each_device):
    model, _ = plans.dynamic_model(each_device)
    with counting() as calls:
        check(model, (0, 3, 4, 5))
    assert calls.nothing_enqueued()
    assert model.stats()["launches"] == 0


class WithMode(plans.ScaleAndShift):
    """Needs the value of the input "mode", if there is one."""

    signature = Signature(
        (*plans.SIGNATURE.inputs, Declared("mode", "int64", ("n",), optional=True)), plans.SIGNATURE.outputs
    )

    def specialise(self, request, progress=None):
        if "mode" not in request.shapes:
            return super().specialise(request)
        if "mode" not in request.values:
            raise NeedsValue(("mode",))
        program = super().specialise(request)
        port = Port("mode", "int64", request.shapes["mode"], value=tuple(request.values["mode"].tolist()))
        return replace(program, plan=replace(program.plan, inputs=(*program.plan.inputs, port)))


def test_an_input_that_decides_the_plan_is_specialised_by_value(device, tmp_path):
    compiler = WithMode()
    model = texelc.Model(Catalogue(compiler.signature, compiler), device)
    x, mode = plans.sample(SHAPE), np.array([0, 2**63 - 1])
    model.run({"x": x})
    model.run({"x": x, "mode": mode})
    mode[1] -= 1
    model.run({"x": x, "mode": mode})
    model.run({"x": x, "mode": [0, 2**63 - 1]})
    assert [list(each.values.get("mode", ())) for each in compiler.requests] == [
        [],
        [0, 2**63 - 1],
        [0, 2**63 - 2],
    ]

    model.save(tmp_path / "m.texelc")
    loaded = texelc.load(tmp_path / "m.texelc", device)
    np.testing.assert_array_equal(loaded.run({"x": x, "mode": mode})["y"], plans.expected(x))
    with pytest.raises(texelc.InputError, match=r"no plan for .* mode holding \[0, 7\]"):
        loaded.run({"x": x, "mode": [0, 7]})


X = np.zeros(SHAPE, np.float32)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"input": X}, 'no input "input"; its inputs are "x", "mode"'),
        ({}, 'missing input "x"'),
        (X, "expected a dict"),
        ({"x": X[0]}, r"must have rank 4, as \[n, c, h, w\], not rank 3"),
        ({"x": X.astype(np.float64)}, '"x" must be float32, not float64'),
        ({"x": X.astype(">f4")}, "must be float32, not >f4"),
        ({"x": None}, "must be float32, not object"),
        ({"x": [[1], [2, 3]]}, "is not an array of float32"),
        ({"x": X, "mode": [0.5, 1]}, "must be int64, not float64"),
    ],
)
def test_a_wrong_feed_is_refused(device, feeds, message):
    model = texelc.Model(Catalogue(WithMode.signature, WithMode()), device)
    with counting() as calls, pytest.raises(texelc.InputError, match=message):
        model.run(feeds)
    assert calls.nothing_enqueued()


def test_a_wrong_size_is_refused(device):
    model = plans.fixed_model(device, plans.scale_and_shift(SHAPE))
    with pytest.raises(texelc.InputError, match=r"shape \[2, 3, 4, 5\], not \[2, 3, 4, 4\]: axis 3"):
        model.run({"x": X[..., 1:]})


def test_threads_share_a_model(device):
    model, requests = plans.dynamic_model(device)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: check(model, (1, 3, 8, 1 + seed % 5), seed), range(200)))
    assert len(requests) == 5


def test_profile_times_each_launch(each_device):
    model, _ = plans.dynamic_model(each_device)
    runs = model.profile({"x": X}, runs=3)
    assert [[(each.kernel, each.nodes) for each in run] for run in runs] == 3 * [
        [("load", ("/mul",)), ("store", ("/add",))]
    ]
    assert all(first.start == 0 <= first.seconds <= second.start for first, second in runs)


def test_running_out_of_memory_leaves_the_model_usable(device, monkeypatch):
    model, _ = plans.dynamic_model(device)
    check(model, SHAPE)
    create = cl.Buffer

    def refuse_the_arena(context, flags, size=0, **rest):
        """Not every driver refuses a buffer that is too large before it is used, but each refuses an empty one."""
        return create(context, flags, 0 if size == 1024 + 4000 else size, **rest)

    refuse_the_arena.from_int_ptr = create.from_int_ptr
    monkeypatch.setattr(cl, "Buffer", refuse_the_arena)
    with pytest.raises(texelc.DeviceError, match=r"out of memory.*memory_budget"):
        check(model, (1, 1, 10, 100))
    check(model, SHAPE)


def test_closing_frees_the_device_without_the_garbage_collector(device):
    gc.collect()
    gc.disable()
    try:
        with plans.dynamic_model(device)[0] as model:
            check(model, SHAPE)
            held = [each for each in gc.get_objects() if type(each).__name__ in ("Executable", "Held")]
            count = len(held)
            del held
        assert sum(type(each).__name__ in ("Executable", "Held") for each in gc.get_objects()) == count - 2
    finally:
        gc.enable()
    for call in (lambda: model.run({"x": X}), model.stats, lambda: model.bind({}, {})):
        with pytest.raises(texelc.InputError, match="closed"):
            call()
    model.close()


def test_stats_and_save_need_a_plan_but_no_device(tmp_path):
    model, _ = plans.dynamic_model("no such device")
    for call in (model.stats, lambda: model.save(tmp_path / "m.texelc")):
        with pytest.raises(texelc.InputError, match="nothing is compiled yet"):
            call()
    model.specialise({"x": X})
    model.save(tmp_path / "m.texelc")
    assert model.stats()["launches"] == 2
