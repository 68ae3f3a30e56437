import copy
import hashlib
import json
import os
import random
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from support import plans
from support.networks import Network

import texelc
from texelc.runtime.build import requirements
from texelc.runtime.format.files import artifact
from texelc.runtime.format.plan import (
    Arena,
    ArenaImage,
    ImageSpec,
    Launch,
    PooledImage,
    Program,
    Slice,
    Strided,
    Texture,
    Upload,
    Weight,
)
from texelc.runtime.opencl import description
from texelc.runtime.statistics import statistics

SHAPES = (1, 2, 3, 4), (2, 2, 5, 5)


def every_kind_of_field():
    program = plans.scale_and_shift(SHAPES[0], {"x": Strided((400, 4, 64, 16), 8), "y": Texture("float16")})
    plan, image = program.plan, ImageSpec(2, 1, "float32")
    extra = Launch(1, (PooledImage(0), ArenaImage(0, 0, 1024, image), Weight("scale", 32, image)), (2, 2), None)
    plan = replace(
        plan,
        inputs=(replace(plan.inputs[0], value=(0.5, float("inf"), *range(22))),),
        steps=(Upload(Weight("scale", 32), Slice(1, 0, 32)), *plan.steps, extra),
        arenas=(*plan.arenas, Arena(32, holds_weights=True)),
        images=(image,),
        features=("fp64",),
        usage={"buffer": (0, 96, 96, 0)},
    )
    return Program(plan, program.weights)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.texelc"
    artifact.write(path, plans.SIGNATURE, [plans.scale_and_shift(shape) for shape in SHAPES])
    return path


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def with_manifest(files, manifest):
    text = json.dumps(manifest).encode()
    return files | {"manifest.json": text, "manifest.sha256": hashlib.sha256(text).hexdigest()}


def test_a_plan_comes_back_as_it_was_written(tmp_path):
    program = every_kind_of_field()
    artifact.write(tmp_path / "m", plans.SIGNATURE, [program], memory_budget=4096)
    contents = artifact.read(tmp_path / "m")
    assert (contents.signature, contents.memory_budget) == (plans.SIGNATURE, 4096)
    assert contents.programs[0].plan == program.plan
    assert contents.programs[0].weights["scale"]().tobytes() == plans.SCALE.tobytes()


def test_plans_share_their_kernels_and_weights(path):
    assert list(members(path)) == ["kernels/0.cl", "kernels/1.cl", "weights/0.bin", "manifest.json", "manifest.sha256"]


def test_a_loaded_model_picks_a_plan_or_lists_them(path, each_device):
    model = texelc.load(path, each_device)
    path.unlink()
    assert model.stats()["inputs"] == {"x": SHAPES[0]}
    for x in map(plans.sample, SHAPES):
        np.testing.assert_array_equal(model.run({"x": x})["y"], plans.expected(x))
    with pytest.raises(texelc.InputError) as refusal:
        model.run({"x": plans.sample((1, 1, 1, 1))})
    assert str(refusal.value).splitlines()[1:] == ["  x=[1, 2, 3, 4]", "  x=[2, 2, 5, 5]"]


def test_saving_a_loaded_model_over_itself_gives_the_same_bytes(path, device):
    before = path.read_bytes()
    model = texelc.load(path, device)
    model.run({"x": plans.sample(SHAPES[1])})
    model.save(path)
    assert path.read_bytes() == before


def test_a_failed_save_leaves_the_old_file(path):
    before = path.read_bytes()
    wrong = replace(plans.scale_and_shift(SHAPES[0]), weights={"scale": lambda: np.zeros(3)})
    with pytest.raises(texelc.ArtifactError, match="has 24 bytes"):
        artifact.write(path, plans.SIGNATURE, [wrong])
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]
    for target in (path.parent, path.parent / "absent" / "m"):
        with pytest.raises(texelc.ArtifactError, match="cannot write"):
            artifact.write(target, plans.SIGNATURE, [])


def test_loading_names_what_the_device_lacks(tmp_path, device):
    program = plans.scale_and_shift(SHAPES[0])
    plan = replace(program.plan, features=("teleport",), local_memory=1 << 40)
    artifact.write(tmp_path / "m", plans.SIGNATURE, [replace(program, plan=plan)])
    with pytest.raises(texelc.DeviceError, match=r'lacks:\n  the feature "teleport"\n  \d+ bytes of local'):
        texelc.load(tmp_path / "m", device)


def test_what_is_not_an_artifact_is_refused(path):
    files = members(path)
    manifest = json.loads(files["manifest.json"])
    damaged = {
        "format version 9, .* upgrade texelc": {"manifest.json": json.dumps(manifest | {"version": 9})},
        "checksum of weights/0.bin": files | {"weights/0.bin": bytes(32)},
        "checksum of kernels/1.cl": files | {"kernels/1.cl": b"kernel void store() {}"},
        "checksum of manifest.json": files | {"manifest.json": json.dumps(manifest)},
        "lacks 'manifest.json'": {"data.pkl": b""},
        "not valid JSON": files | {"manifest.json": b"[" * 100_000},
        "holds no plan": with_manifest(files, manifest | {"plans": []}),
        "unknown field 'extra'": with_manifest(files, manifest | {"extra": 1}),
        "lacks the 32 bytes": with_manifest(files, manifest | {"weights": {"scale": "kernels/0.cl"}}),
    }
    for message, content in damaged.items():
        rewrite(path, content)
        with pytest.raises(texelc.ArtifactError, match=message):
            texelc.load(path)
    rewrite(path, files, zipfile.ZIP_DEFLATED)
    others = {"compressed": path, "No such file": path.with_name("absent"), "directory": path.parent}
    for message, other in (others | {"not a texelc artifact": __file__, "expected the path": None}).items():
        with pytest.raises(texelc.ArtifactError, match=message):
            texelc.load(other)


def test_kernels_are_deflated_up_to_a_limit(path, monkeypatch):
    with zipfile.ZipFile(path) as archive:
        kernel = archive.getinfo("kernels/0.cl")
    assert kernel.compress_size < kernel.file_size
    monkeypatch.setattr(artifact, "_MAX_SOURCE_BYTES", kernel.file_size - 1)
    with pytest.raises(texelc.ArtifactError, match="its kernels are larger than the limit"):
        texelc.load(path)


def test_a_slice_outside_its_arena_is_refused(path):
    program = plans.scale_and_shift(SHAPES[0])
    artifact.write(path, plans.SIGNATURE, [replace(program, plan=replace(program.plan, arenas=(Arena(1119),)))])
    with pytest.raises(texelc.ArtifactError, match=r"in step 0, Slice.* is out of bounds"):
        artifact.read(path)


def test_damaged_bytes_are_refused_or_harmless(path):
    original, rng = path.read_bytes(), random.Random(0)
    intact = [program.plan for program in artifact.read(path).programs]
    directory = original.index(b"PK\x01\x02")
    places = [*range(64), *range(directory, len(original)), *rng.sample(range(directory), 200)]
    cases = [original[:at] + bytes([original[at] ^ rng.randrange(1, 256)]) + original[at + 1 :] for at in places]
    refused = 0
    for data in cases + [original[:length] for length in range(0, len(original), 97)]:
        path.write_bytes(data)
        try:
            programs = artifact.read(path).programs
        except texelc.ArtifactError:
            refused += 1
            continue
        assert [program.plan for program in programs] == intact
        assert programs[0].weights["scale"]().tobytes() == plans.SCALE.tobytes()
    assert refused > len(cases) // 2


def places_in(value, place=()):
    yield place
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value))[:4]:
            yield from places_in(value[key], (*place, key))


def test_any_manifest_with_a_valid_checksum_is_refused_or_usable(tmp_path, device):
    path, target, rng = tmp_path / "m", description.describe(device), random.Random(0)
    artifact.write(path, plans.SIGNATURE, [every_kind_of_field()], 4096, {"x": texelc.Padded(1)})
    files = members(path)
    original = json.loads(files["manifest.json"])
    junk = [None, True, -1, 0, 7, 10**400, 1e300, float("nan"), "", "object", "\ud800", [], [[]], [-1], {}]
    outcomes = set()
    for *parents, key in list(places_in(original))[1:]:
        for value in rng.sample(junk, 4):
            holder = manifest = copy.deepcopy(original)
            for parent in parents:
                holder = holder[parent]
            holder[key] = value
            rewrite(path, with_manifest(files, manifest))
            try:
                contents = artifact.read(path)
            except texelc.ArtifactError:
                outcomes.add("refused")
                continue
            requirements.lacking(contents.programs[0].plan, target, 1 << 30)
            assert statistics(contents.programs[0].plan)["activation_bytes"] >= 0
            outcomes.add("usable")
    assert outcomes == {"refused", "usable"}


def test_weights_are_aligned_for_mapping(tmp_path):
    net = Network((1, 64, 4, 4))
    texelc.compile(net.model(net.conv(net.conv("x"), kernel=1)), target="cpu").save(tmp_path / "m.texelc")
    data = (tmp_path / "m.texelc").read_bytes()
    with zipfile.ZipFile(tmp_path / "m.texelc") as archive:
        weights = [archive.read(name) for name in archive.namelist() if name.startswith("weights/")]
    assert max(map(len, weights)) >= 1 << 16
    assert [data.index(weight) % (4096 if len(weight) >= 1 << 16 else 128) for weight in weights] == [0] * len(weights)
