"""The harness checks, times and tunes an exported model with nothing but a C compiler, and reports to texelc."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import awkward, boards, drivers, exported
from support.onnx_graphs import parsed, random

import texelc
from texelc.compiler.settings import targets
from texelc.compiler.tuning.records import Records
from texelc.runtime.common.errors import ArtifactError
from texelc.runtime.format.files import profiles
from texelc.runtime.opencl import devices
from texelc.tools.cli import main
from texelc.tools.export.harness import candidates

RATES = "launch_us", "bandwidth_gbs", "gflops", "texture_cost"
PRODUCT = parsed("g (float[64, 96] x) => (float[64, 80] y) { y = MatMul(x, w) }", w=random(96, 80))
COUNTER = parsed("""g (float[4] x, float[4] past) => (float[4] y, float[4] present) {
    present = Add(past, x) y = Softmax(present) }""")


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr("texelc.runtime.execute.probes.COPIED_BYTES", 1 << 20)


def export(source, folder, *flags):
    onnx.save(source, folder / "m.onnx")
    assert main(["export", str(folder / "m.onnx"), "-o", str(folder), *map(str, flags)]) == 0
    return folder


def build(folder, compiler="cc"):
    command = [compiler, "-std=c99", *exported.STRICT, "harness.c", "-o", "harness", "-ldl"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def run(folder, *flags, board=None, status=0):
    """Returns what the harness prints, and its report. Without a board, it runs on the tests' own device."""
    built = build(folder)
    assert built.returncode == 0, built.stderr
    own = ["--driver", exported.loader(), "--device", devices.select(None).device.name.strip()]
    variables = board and awkward.environment(awkward.BOARDS[board])
    command = ["./harness", *([] if board else own), *flags]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    report = folder / "report.json"
    return done.stdout + done.stderr, report.exists() and json.loads(report.read_text())


def without_rates(target):
    return replace(target, **dict.fromkeys(RATES, 1.0))


def change_candidates(monkeypatch, *changes):
    """Puts a statement at the start of each trial of a problem in turn."""
    generate, statements = candidates.generate, iter(changes)

    def changed(task, fields):
        candidate = generate(task, fields)
        kernel = candidate.trial.kernel
        source = re.sub(rf"(void {kernel.name}\([^)]*\) {{)", rf"\1 {next(statements)}", kernel.source)
        assert source != kernel.source
        return replace(candidate, trial=replace(candidate.trial, kernel=replace(kernel, source=source)))

    monkeypatch.setattr(candidates, "generate", changed)


def test_tuning_survives_bad_candidates_and_its_report_is_a_profile_and_records(tmp_path, monkeypatch):
    """The default is made slow. Then come a quick wrong kernel, one that crashes, one that is no C, and a good one."""
    slow = "for (int spin = 0; spin < 300000; spin++) if (*(volatile __global const int*)p1 == -1) return;"
    change_candidates(monkeypatch, slow, "return;", "*(volatile __global int*)8 = 0;", "?", "")
    printed, report = run(export(PRODUCT, tmp_path, "--harness", "--candidates", 4))
    assert 'output "y" is right' in printed and "result differs" in printed and "crashed" in printed
    assert report["failed_trials"] == 3 and report["run_us"] > 0 and report["kernels"][0]["flops"] == 2 * 64 * 96 * 80
    (record,) = report["records"]
    assert record["microseconds"] < record["default_microseconds"] / 2
    assert all(json.dumps(record["config"]) not in line for line in report["problems"].splitlines())

    target = targets.resolve(file := tmp_path / "report.json")
    assert without_rates(target) == without_rates(boards.described())
    assert target.launch_us == pytest.approx(1e6 / report["probes"]["launches"], rel=0.01)
    assert main(["devices", "--report", str(file), "-o", str(tmp_path / "profile.json")]) == 0
    assert targets.resolve(tmp_path / "profile.json") == target

    (default := tmp_path / "default").mkdir(), (tuned := tmp_path / "tuned").mkdir()
    # Where launches are chained, so short a kernel would take no record.
    apart = replace(target, features=tuple(each for each in target.features if each != "ptx_chains"))
    profiles.write_profile(profile := tmp_path / "profile.json", apart)
    export(PRODUCT, default, "--target", profile), export(PRODUCT, tuned, "--target", profile, "--tuning", file)
    assert (default / "m.c").read_text() != (tuned / "m.c").read_text()
    feeds = {"x": random(64, 96)}
    expected = texelc.compile(PRODUCT).run(feeds)["y"]
    np.testing.assert_allclose(texelc.compile(PRODUCT, target=file, tuning=file).run(feeds)["y"], expected, atol=1e-4)
    with pytest.raises(ArtifactError, match="report of a harness"):
        Records().write(file)


def plant_fault(folder, launch):
    """Has every other work-group of a launch do its neighbour's work, as a driver that miscompiles it might."""
    code = (folder / "m.c").read_text()

    def table(name):
        return re.search(rf" {name}\[\] = {{\n(.*?)\n}};", code, re.DOTALL)[1]

    for choice in re.findall(r"\d+", table("choices_of_launches").splitlines()[launch]):
        number = re.search(r"\d+", table("choice_specs").splitlines()[int(choice)])[0]
        program = table("program_specs").splitlines()[int(number)]
        text = table(re.search(r"source_\d+", program)[0])
        code = code.replace(text, text.replace("get_group_id(0)", "get_group_id(0) / 2 * 2"))
    (folder / "m.c").write_text(code)


@pytest.mark.parametrize("board", [None, *(pytest.param(each, marks=pytest.mark.slow) for each in awkward.BOARDS)])
def test_it_describes_the_device_and_names_a_wrong_kernel(board, tmp_path):
    # The stages of a chain are not checked one by one.
    profiles.write_profile(own := tmp_path / "own.json", drivers.unchained(devices.select(None).device))
    flags = ["--target", awkward.BOARDS[board].target, "--precision", "fp16"] if board else ["--target", own]
    _, report = run(export(boards.cnn()[0], tmp_path, "--harness", "--candidates", 0, *flags), board=board)
    assert not report["problems"] and "first_wrong_kernel" not in report and not report["records"]
    assert all(each["error"] is not None for each in report["kernels"])
    described = awkward.run(awkward.BOARDS[board], boards.described) if board else boards.described()
    assert without_rates(targets.resolve(tmp_path / "report.json")) == without_rates(described)

    launch, label = next((n, each["kernel"]) for n, each in enumerate(report["kernels"]) if "Conv15" in each["kernel"])
    plant_fault(tmp_path, launch)
    printed, wrong = run(tmp_path, board=board, status=1)
    assert 0 < launch < len(report["kernels"]) - 1 and wrong["first_wrong_kernel"] == {
        "launch": launch,
        "kernel": label,
    }
    assert "is WRONG" in printed and f'the first kernel that differs is that of launch {launch}, "{label}"' in printed


@pytest.mark.slow
@pytest.mark.parametrize("board", awkward.BOARDS)
def test_a_boards_report_compiles_a_model_that_needs_no_fallback_for_its_features(board, tmp_path):
    source, habits = boards.cnn()[0], awkward.BOARDS[board]
    _, first = run(export(source, tmp_path, "--harness", "--candidates", 1, "--target", habits.target), board=board)
    assert first["records"]
    shutil.copy(tmp_path / "report.json", file := tmp_path / "board.json")
    _, second = run(export(source, tmp_path, "--harness", "--target", file, "--tuning", file), board=board)
    assert not second["problems"] and "lacks" not in second["warning"] and second["exported_for"] == habits.name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (boards.detector(), ["--picture", "images=NV12:90x160:letterbox"]),
        (boards.chain(), ["--shape", "x0=1..40x16"]),
        (COUNTER, ["--state", "past=present"]),
        (boards.cnn()[0], ["--memory-budget", "200KiB"]),
    ],
    ids=["picture and suppression", "open size", "state", "budget"],
)
def test_it_checks_models_with_other_features(source, flags, tmp_path):
    _, report = run(export(source, tmp_path, "--harness", "--candidates", 1, *flags))
    assert not report["problems"] and report["kernels"] and all(each["error"] == 0 for each in report["kernels"])


@pytest.fixture(scope="module")
def of_an_artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    texelc.compile(PRODUCT).save(folder / "m.texelc")
    assert main(["export", str(folder / "m.texelc"), "-o", str(folder), "--harness"]) == 0
    return folder


@pytest.fixture
def folder(of_an_artifact, tmp_path):
    return shutil.copytree(of_an_artifact, tmp_path / "copy")


def test_it_builds_for_aarch64(folder):
    if not shutil.which(compiler := "aarch64-linux-gnu-gcc"):
        pytest.skip(f"{compiler} is not installed")
    assert (built := build(folder, compiler)).returncode == 0, built.stderr
    assert (folder / "harness").read_bytes()[18] == 183  # ELF's number for AArch64


def test_it_refuses_files_that_do_not_belong_together(folder):
    data = bytearray((folder / "harness.data").read_bytes())
    data[200] ^= 1
    (folder / "harness.data").write_bytes(data)
    assert "is damaged" in run(folder, status=1)[0]
    export(boards.chain(1), folder, "--shape", "x0=2x16")
    assert "export it with --harness" in build(folder).stderr


def test_without_a_driver_it_reports_why(folder):
    printed, report = run(folder, "--driver", "no-such-library.so", status=1)
    assert "no-such-library.so" in printed and "no-such-library.so" in report["problems"]
    with pytest.raises(ArtifactError, match="could not open a device"):
        targets.resolve(folder / "report.json")


@pytest.mark.parametrize("damage", [{"device": {}}, {"device": 3}, {"version": 99}, {"platform": None}])
def test_a_damaged_report_is_refused(damage, tmp_path):
    whole = {
        "format": "texelc-report",
        "version": 1,
        "device": {"extensions": ""},
        "platform": {},
        "x86_vnni": False,
        "x86_avx2": False,
    }
    (file := tmp_path / "report.json").write_text(json.dumps(whole | damage))
    for read in targets.resolve, Records.read:
        with pytest.raises(ArtifactError, match="cannot use the report"):
            read(file)


def test_a_profile_from_a_pipe_is_not_used_up_in_looking_for_a_report():
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        pipe.write(profiles.format_profile(target := targets.BUILT_IN["mali-g52"]))
        pipe.close()
        assert targets.resolve(f"/dev/fd/{reader}") == target


def test_the_command_refuses_what_it_cannot_do(tmp_path, capsys):
    onnx.save(PRODUCT, file := tmp_path / "m.onnx")
    (tmp_path / "harness.c").write_text("int main(void) {}")
    for flags, reason in (
        (["--harness"], "not from an earlier export"),
        (["--harness", "--name", "harness"], "choose another --name"),
        (["--candidates", "3"], "only with --harness"),
    ):
        assert main(["export", str(file), "-o", str(tmp_path), *flags]) == 1
        assert reason in capsys.readouterr().err
