"""A launch takes the first of its choices that the device can run, from Python and from C."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from support import exported
from support.plans import fixed_model, signature_of

import texelc
from texelc.runtime.format.files import artifact
from texelc.runtime.format.plan import Alternative, Kernel, Launch, Output, Plan, Port, Program
from texelc.runtime.format.target import FEATURES
from texelc.tools.export.kernels import FEATURE_TESTS


def writer(number, **fields):
    """A kernel whose result tells which it is, and how large its work-groups were."""
    source = f"kernel void k(global int *y) {{ y[0] = {number}; y[1] = get_local_size(0); }}"
    return replace(Kernel("k", source), **fields)


def self_test(body, items=1):
    size = f"__attribute__((reqd_work_group_size({items}, 1, 1)))"
    return Kernel("probe", f"kernel {size} void probe(global int *out) {{ {body} }}")


def program(first, group=2, last=None):
    """Two launches of `first`, each of which falls back on a kernel that the device lacks, and then on `last`."""
    kernels = first, writer(2, features=("arm_mmul",)), last or writer(3)
    others = Alternative(1, (4,), (4,)), Alternative(2, (8,), (8,))
    launch = Launch(0, (Output(0),), (group,), (group,), ("node",), alternatives=others)
    return Program(Plan((), (Port("y", "int32", (2,)),), kernels, (launch, launch)), {})


def in_c(model, device, place):
    built = exported.Exported(exported.build(model, place), device)
    return built.run({})["y"].tolist(), built.warning()


@pytest.mark.parametrize(
    ("first", "group", "reason"),
    [
        (writer(1), 2, None),
        (writer(1, self_test=self_test("if (get_local_id(0) == 3) *out = 0;", 4)), 2, None),
        (writer(1, features=("dot_qcom",)), 2, 'needs the feature "dot_qcom"'),
        (writer(1, options="-cl-std=CL9.0"), 2, "needs OpenCL C 9.0"),
        (writer(1, source="no OpenCL"), 2, "cannot build"),
        (writer(1), 1 << 20, "work-groups of 1048576 items"),
        (writer(1, self_test=self_test("*out = 7;")), 2, 'passes the self-test "probe"'),
        (writer(1, self_test=self_test("")), 2, 'passes the self-test "probe"'),
        (writer(1, self_test=self_test("no OpenCL")), 2, 'passes the self-test "probe"'),
    ],
)
def test_the_first_choice_that_can_run_is_taken(device, tmp_path, first, group, reason):
    made = program(first, group)
    artifact.write(tmp_path / "m.texelc", signature_of(made.plan), [made])
    model, expected = texelc.load(tmp_path / "m.texelc", device), [3, 8] if reason else [1, 2]
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert model.run({})["y"].tolist() == expected
        model.bind({}, {"y": (y := np.zeros(2, np.int32))}).run().wait()
    result, warning = in_c(model, device, tmp_path)
    assert y.tolist() == result == expected
    assert len(caught) == bool(warning) == bool(reason)
    assert not reason or (reason in str(caught[0].message) and reason in warning and "2 of 2 launches" in warning)


def test_the_last_choice_gives_the_error(device, tmp_path):
    model = fixed_model(device, program(writer(1, source="?"), last=writer(3, self_test=self_test("*out = 1;"))))
    with pytest.raises(texelc.DeviceError, match='"k" of "node" needs a device that passes the self-test'):
        model.run({})
    with pytest.raises(exported.Failure, match="passes the self-test") as failure:
        in_c(model, device, tmp_path)
    assert failure.value.status == exported.UNSUPPORTED


@pytest.mark.filterwarnings("ignore:.*fallback kernel")
def test_a_verdict_is_kept(device, tmp_path, monkeypatch):
    """Each side is made to believe that a good device has failed."""
    monkeypatch.setenv("TEXELC_CACHE_DIR", str(tmp_path))
    made = program(writer(1, self_test=self_test("*out = 0; /* kept */")))
    assert fixed_model(device, made).run({})["y"][0] == in_c(fixed_model(device, made), device, tmp_path)[0][0] == 1
    (own,) = (each for each in tmp_path.glob("binaries/*") if each.read_bytes().startswith(b"passed"))
    texelc.runtime.common.cache.write_entry(own, b"failed")
    (of_c,) = tmp_path.glob("*.passed")
    of_c.rename(of_c.with_suffix(".failed"))
    assert fixed_model(device, made).run({})["y"][0] == in_c(fixed_model(device, made), device, tmp_path)[0][0] == 3


def test_an_alternative_out_of_bounds_is_refused(tmp_path):
    plan = program(writer(1)).plan
    steps = (replace(plan.steps[0], alternatives=(Alternative(1, (6,), (4,)),)),)
    artifact.write(tmp_path / "m.texelc", signature_of(plan), [Program(replace(plan, steps=steps), {})])
    with pytest.raises(texelc.ArtifactError, match="invalid launch sizes"):
        texelc.load(tmp_path / "m.texelc")


def test_c_can_test_for_every_feature():
    assert FEATURE_TESTS.keys() == FEATURES.keys() and len(FEATURES) <= 64
