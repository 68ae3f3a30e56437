"""Runs each lit test in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

LIT = "import lit.main; lit.main.main()"
TESTS = Path(__file__).parent
FILES = sorted(str(path.relative_to(TESTS)) for path in TESTS.rglob("*") if path.suffix in (".mlir", ".onnxtxt"))


@pytest.mark.parametrize("name", FILES)
def test_lit(name):
    command = [sys.executable, "-c", LIT, "--verbose", "--skip-test-time-recording", TESTS / name]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
