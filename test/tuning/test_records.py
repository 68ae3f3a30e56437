import json

import numpy as np
import pytest

from texelc._matmul import product_model
from texelc.compiler.driver import Compiler
from texelc.compiler.kernels.problems import Problem
from texelc.compiler.settings import targets
from texelc.compiler.tuning.records import Record, Records
from texelc.runtime.common.errors import ArtifactError
from texelc.runtime.format.request import Request

TARGET = targets.resolve("cpu")
FAMILY = "matmul direct float32 float32 float32"


def record(rows=3, microseconds=10.0, device="cpu", m=60):
    config = {"schedule": "direct", "vector": 8, "rows": rows}
    return Record(device, "", Problem(FAMILY, (1, m, 8, 1, 16)), config, microseconds)


def work_items(path, m):
    """A work-item takes `rows` rows, so this shows which config was used."""
    compiler = Compiler(product_model(np.dtype(np.float32)), TARGET, tuning=path)
    return compiler.specialise(Request({"a": (m, 16), "b": (16, 8)})).plan.steps[0].global_size[0]


def test_a_record_serves_its_problem_and_near_neighbours_on_its_device(tmp_path):
    Records([record(), record(rows=1, device="another")]).write(path := tmp_path / "r")
    assert work_items(path, 60) == 20
    assert work_items(path, 90) == 30
    assert work_items(path, 600) == work_items(None, 600) != 200


def test_a_record_that_no_longer_applies_is_passed_over(tmp_path):
    Records([record(rows=999)]).write(path := tmp_path / "r")
    assert work_items(path, 60) == work_items(None, 60)


def test_files_merge_by_concatenation_and_the_faster_record_wins(tmp_path):
    Records([record(rows=2, microseconds=5), record(m=6000, rows=5)]).write(tmp_path / "a")
    Records([record(rows=3, microseconds=7)]).write(tmp_path / "b")
    (merged := tmp_path / "c").write_text((tmp_path / "a").read_text() + (tmp_path / "b").read_text(), newline="\r\n")
    assert (work_items(merged, 60), work_items(merged, 6000)) == (30, 1200)


HEADER = json.dumps({"format": "texelc-tuning", "version": 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "texelc-tuning", "version": 99}', "line 1: version 99 is newer"),
        ("{}", "line 1: it is not the header"),
        (HEADER + '\n{"device": "cp', "line 2"),
        (HEADER + '\n{"device": "cpu"}', "line 2: it is not a record"),
        (HEADER + "\n" + "[" * 100_000, "line 2"),
    ],
    ids=["newer", "headless", "truncated", "incomplete", "nested"],
)
def test_a_damaged_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "r").write_text(text)
    with pytest.raises(ArtifactError, match=message):
        work_items(path, 60)
