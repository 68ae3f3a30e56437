"""The examples that use real models. They need what their first lines install, and Hugging Face."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.clients
EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, *arguments):
    return subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_chat_remembers_the_turn_before_and_its_draws_follow_the_seed():
    pytest.importorskip("optimum.exporters.onnx")
    answers = output_of("chat.py", "--tokens=16", "What is the capital of France?", "Which river flows through it?")
    assert "Paris" in answers and "Seine" in answers
    first, again, other = (
        output_of("chat.py", "--tokens=16", "--temperature=1", f"--seed={n}", "Tell a story.") for n in "112"
    )
    assert first == again != other


def test_what_is_spoken_is_transcribed(tmp_path):
    for package in "piper", "optimum.exporters.onnx":
        pytest.importorskip(package)
    output_of("speak.py", "The quick brown fox jumps over the lazy dog.", "-o", tmp_path / "fox.wav")
    assert "quick brown fox" in output_of("transcribe.py", tmp_path / "fox.wav").lower()
