"""Chained launches. On a device without the feature, their programs run stage by stage."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from support import drivers
from support.counting import counting
from support.generator.settings import RandomCompiler, Settings
from support.networks import Network, random_network
from support.onnx_graphs import graph, random, reference
from support.plans import fixed_model, signature_of
from support.ptx import in_stages

import texelc
from texelc.compiler.chains.chain_cost import Member, Planner
from texelc.compiler.chains.dispatcher import MAX_MEMBERS
from texelc.compiler.driver import Compiler
from texelc.compiler.kernels.base.occupancy import Needs, Pace, registers_within
from texelc.compiler.kernels.map import Map, MapConfig
from texelc.compiler.kernels.rows import Normalise, RowsConfig
from texelc.compiler.passes.kernels import chain_launches
from texelc.compiler.settings import targets
from texelc.plans.catalogue import Catalogue
from texelc.runtime.build import programs
from texelc.runtime.format import steps
from texelc.runtime.format.files import artifact
from texelc.runtime.format.plan import Chain, Scalar, Table, WholeArena
from texelc.runtime.format.request import Request
from texelc.runtime.format.target import UnitLimits
from texelc.runtime.model import Model
from texelc.runtime.opencl import description, devices
from texelc.runtime.statistics import statistics

UNCHAINED = targets.resolve("desktop-gpu")
CHAINED = replace(UNCHAINED, features=(*UNCHAINED.features, "ptx_chains"))


def compiled(model, feeds, target=CHAINED, **options):
    return Compiler(model, target, **options).specialise(Request({name: x.shape for name, x in feeds.items()}))


def runnable(device, program):
    return fixed_model(device, program if "ptx_chains" in description.describe(device).features else in_stages(program))


def tower(layers):
    net, x = Network((1, 8, 12, 12)), "x"
    for layer in range(layers):
        x = net.node("Tanh", [net.conv(x, kernel=3 if layer % 2 else 1)])
    return net.model(x), net.feeds


@pytest.mark.parametrize(("seed", "optimize"), [(1, "performance"), (2, "size")])
def test_chains_give_the_same_bits_as_launches(device, seed, optimize):
    model, feeds = random_network(seed, blocks=2)
    program = compiled(model, feeds, optimize=optimize)
    assert len(steps.enqueued(program.plan)) * 3 <= len(steps.launches(program.plan))
    expected = runnable(device, compiled(model, feeds, UNCHAINED, optimize=optimize)).run(feeds)
    chained = runnable(device, program)
    chained.run({name: np.full_like(x, np.nan) for name, x in feeds.items()})
    np.testing.assert_equal(chained.run(feeds), expected)


def test_a_family_with_large_work_groups_launches(device, monkeypatch):
    monkeypatch.setattr(Normalise, "default", lambda _: RowsConfig(team=512))
    net = Network((1, 8, 3, 700))
    model = net.model(net.conv(net.node("Softmax", [net.conv("x", kernel=1)]), kernel=1))
    program = compiled(model, net.feeds, replace(CHAINED, max_work_group=1024))
    assert [chain.launch.local_size for chain in steps.chains(program.plan)] == [(512,)]
    (actual,), (expected,) = runnable(device, program).run(net.feeds).values(), reference(model, net.feeds)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("items", "resident", "registers"), [(128, 4, 128), (448, 1, 128), (64, 1, 255), (96, 5, 128)])
def test_the_limit_on_registers_lets_the_planned_work_groups_in(items, resident, registers):
    assert registers_within(UnitLimits(), items, resident) == registers


def test_small_work_groups_share_one_of_the_family(device, monkeypatch):
    """The last work-group of the stage is not full."""
    monkeypatch.setattr(Map, "default", lambda _: MapConfig(items=32))
    monkeypatch.setattr(Normalise, "default", lambda _: RowsConfig(team=128))
    net = Network((1, 5, 7, 127))
    model = net.model(net.node("Softmax", [scaled := net.node("Tanh", ["x"])]), scaled)
    program = compiled(model, net.feeds)
    ((launch, stages),) = [(chain.launch, chain.stages) for chain in steps.chains(program.plan)]
    assert [stage.global_size[0] // stage.local_size[0] for stage in stages] == [139, 35]
    assert launch.global_size[0] // 128 < 139
    actual = runnable(device, program).run(net.feeds).values()
    for one, expected in zip(actual, reference(model, net.feeds), strict=True):
        np.testing.assert_allclose(one, expected, rtol=0, atol=1e-6)


def test_a_kernel_left_out_of_its_family_does_not_size_the_work_groups(device, monkeypatch):
    """The softmax has the largest work-groups, and is left over after the last full chain."""
    monkeypatch.setattr(Map, "default", lambda _: MapConfig(items=32))
    monkeypatch.setattr(Normalise, "default", lambda _: RowsConfig(team=128))
    monkeypatch.setattr(chain_launches, "MAX_STAGES", 2)
    net = Network((1, 5, 7, 127))
    turned = net.node("Transpose", [scaled := net.node("Tanh", ["x"])], perm=[0, 2, 1, 3])
    model = net.model(net.node("Softmax", [turned]), turned, scaled)
    program = compiled(model, net.feeds)
    assert [len(chain.stages) for chain in steps.chains(program.plan)] == [2]
    actual = runnable(device, program).run(net.feeds).values()
    for one, expected in zip(actual, reference(model, net.feeds), strict=True):
        np.testing.assert_allclose(one, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("count", [1, 5])
def test_a_kernel_may_have_no_work_at_the_typical_size(device, count):
    """The slice runs backwards from the first row to the last but one, so it is empty unless there is one row."""
    feeds = {"x": random(8, 3), "keep": np.arange(8) < count}
    body = "kept = Compress<axis = 0>(x, keep) y = Slice(kept, zero, end, zero, step)"
    compiler = RandomCompiler(graph(body, feeds, zero=[0], end=[-2], step=[-1]), device, Settings(chains=True))
    with Model(Catalogue(compiler.signature, compiler), device) as model:
        np.testing.assert_array_equal(model.run(feeds)["y"], feeds["x"][:count][0:-2:-1], strict=True)


def test_only_constants_are_read_ahead_of_the_wait():
    net = Network((1, 64, 12, 12))
    model = net.model(net.conv(net.conv("x", kernel=1), kernel=1))
    target = replace(CHAINED, features=(*CHAINED.features, "ptx_async_copy"))
    family = compiled(model, net.feeds, target).plan.kernels[-1].source
    members = re.findall(r"void member\d\((.*?)\) \{(.*?)ptx_await_stage", family, re.S)
    assert members
    for parameters, early in members:
        source, weight, *_, result = re.findall(r"p\d+", parameters)[2:]
        read = set(re.findall(r"\bp\d+", early))
        assert weight in read and not read & {source, result}


def waves_of(program):
    """Returns the count that each stage of the only chain waits for."""
    (chain,) = steps.chains(program.plan)
    table = chain.launch.arguments[1].values
    return [each // MAX_MEMBERS for each in table[:: len(table) // len(chain.stages)]]


def test_branches_wait_only_for_their_common_input(layers_apart, device):
    feeds = {"x": random(1, 8, 6, 6)}
    body = "t = Conv(x, w)  a = Conv(t, u)  b = Conv(t, v)  y = MatMul(a, b)"
    source = graph(body, feeds, **{name: random(8, 8, 1, 1, seed=ord(name)) for name in "uvw"})
    first, one, other, last = waves_of(program := compiled(source, feeds))
    assert first < one == other < last
    np.testing.assert_allclose(runnable(device, program).run(feeds)["y"], reference(source, feeds)[0], atol=2e-3)


def test_a_stage_waits_for_the_last_reader_of_the_memory_that_it_takes_over(layers_apart, device):
    """The second branch needs nothing from the first, but its result lies where the first one's input did."""
    feeds = {"x": random(1, 8, 6, 6)}
    body = "t = Conv(x, w)  a = Conv(t, u)  b = Conv(x, v)  y = MatMul(a, b)"
    source = graph(body, feeds, **{name: random(8, 8, 1, 1, seed=ord(name)) for name in "uvw"})
    stages = steps.launches((program := compiled(source, feeds)).plan)
    offsets = [[each.value for each in stage.arguments if isinstance(each, Scalar)] for stage in stages]
    assert offsets[1][0] == offsets[2][2] and len(set(waves_of(program))) == 4
    np.testing.assert_allclose(runnable(device, program).run(feeds)["y"], reference(source, feeds)[0], atol=2e-3)


def test_small_constants_share_one_argument(layers_apart, device):
    model, feeds = tower(6)
    pooled, apart = compiled(model, feeds), compiled(model, feeds, UNCHAINED)
    assert len({each for each in steps.weights_of(pooled.plan) if each.size and not each.writable}) == 1
    assert len(set(steps.weights_of(apart.plan))) == 6
    np.testing.assert_equal(runnable(device, pooled).run(feeds), runnable(device, apart).run(feeds))


def test_one_program_serves_every_chain_of_a_family():
    stats = statistics(compiled(*tower(30)).plan)
    assert (stats["launches"], stats["kernels"]) == (3, 1)


def test_the_kernels_before_a_block_that_repeats_do_not_crowd_it_out_of_their_family():
    stem, block = ["s0", "s1", "s2"], [f"b{number}" for number in range(10)]
    light = Member(64, Needs(128, 32, 0), Pace(1000, 0), can_share_group=False)
    (family,) = Planner(stem + block + block, dict.fromkeys(stem + block, light), CHAINED).best()
    assert set(block) <= set(family)


def test_kernels_that_take_images_keep_their_own_launches():
    net = Network((1, 8, 12, 12))
    model = net.model(net.conv(net.conv(net.conv("x"))))
    assert steps.chains(compiled(model, net.feeds).plan)
    assert not steps.chains(compiled(model, net.feeds, memory="texture").plan)


def test_an_artifact_keeps_its_chains_and_names_the_feature(tmp_path):
    program = compiled(*tower(4))
    artifact.write(tmp_path / "m.texelc", signature_of(program.plan), [program])
    assert steps.chains(artifact.read(tmp_path / "m.texelc").programs[0].plan) == steps.chains(program.plan) != []
    with pytest.raises(texelc.DeviceError, match='the feature "ptx_chains"'):
        texelc.load(tmp_path / "m.texelc", drivers.find("pocl"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda chain: replace(chain, stages=(replace(chain.stages[0], kernel=99),)),
        lambda chain: replace(chain, launch=replace(chain.launch, awaits=(0,))),
        lambda chain: replace(chain, launch=replace(chain.launch, kernel=99)),
        lambda chain: replace(chain, launch=replace(chain.launch, arguments=(WholeArena(9),))),
        lambda chain: replace(chain, launch=replace(chain.launch, arguments=(Table((1 << 63,)),))),
    ],
)
def test_an_artifact_with_an_invalid_chain_is_refused(tmp_path, damage):
    program = compiled(*tower(4))
    plan = replace(program.plan, steps=tuple(map(damage, steps.chains(program.plan))))
    artifact.write(tmp_path / "m.texelc", signature_of(plan), [replace(program, plan=plan)])
    with pytest.raises(texelc.ArtifactError, match="its plan is invalid"):
        artifact.read(tmp_path / "m.texelc")


def test_a_run_launches_the_chains_and_a_profile_the_steps(layers_apart, device):
    """Here a chain is the last step's own launch, so that any device can run it."""
    model, feeds = tower(3)
    program = compiled(model, feeds, description.describe(device))
    launches = tuple(steps.launches(program.plan))
    chain = Chain(launches[-1], launches)
    chained = fixed_model(device, replace(program, plan=replace(program.plan, steps=(chain,))))
    chained.run(feeds)
    assert [timing.nodes[0] for timing in chained.profile(feeds)[0]] == ["Conv0", "Conv2", "Conv4"]
    with counting() as calls:
        chained.run(feeds)
    assert len(calls.launches) == chained.stats()["launches"] == 1


def test_chains_on_several_queues_at_once_never_read_stale_memory(layers_apart, device):
    drivers.needs(device, "ptx_chains")
    model, feeds = tower(30)
    inputs = [{"x": feeds["x"] * scale} for scale in (1, -0.5, 2)]
    plain = fixed_model(device, compiled(model, feeds, UNCHAINED))
    expected, program = [plain.run(each) for each in inputs], compiled(model, feeds)

    def hammer(_):
        chained = fixed_model(device, program)
        for run in range(1500):
            np.testing.assert_equal(chained.run(inputs[run % 3]), expected[run % 3])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hammer, range(4)))


def test_no_load_in_a_chain_goes_round_the_wait(device):
    """NVIDIA's binaries are PTX, in which `ld.global.nc` may see memory as it was when the launch began."""
    drivers.needs(device, "ptx_chains")
    program = programs.build(devices.select(device).context, device, compiled(*tower(4)).plan.kernels[-1])
    (binary,) = program.get_info(cl.program_info.BINARIES)
    assert b"ld.acquire.gpu" in binary and b"ld.global.nc" not in binary
