"""Times the way to a first result and to a second shape, beside an older checkout of texelc.

    python benchmarks/startup.py --baseline OLD_CHECKOUT resnet50 minilm piper ocr

A case is a model of models.py or of cells.py, `piper`, `ocr` (it needs the package rapidocr-onnxruntime), or a decoder
of the shape of `llama` or `smollm2`, which may end in `-int4`. Each runs in a new process with empty caches, and the
time includes starting Python. With `--warm` it then runs once more. `TEXELC_DEVICE` chooses the device.
"""

import argparse
import compileall
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import checks
import models
import numpy as np
import onnx
from zoo.llama import Llama

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LINES = "The quick brown fox", "jumps over the lazy dog, twice", "0123456789"
_SMOLLM2 = Llama(30, 576, 9, 3, 64, 1536, 49152, dtype="float32")


class Case(NamedTuple):
    opener: str
    file: str
    options: dict[str, Any]
    inputs: list[Any]


def _page(width: int, lines: int) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    draw = ImageDraw.Draw(page := Image.new("RGB", (width, 480), "white"))
    for number, line in enumerate(LINES[:lines]):
        draw.text((30, 40 + 90 * number), line, "black", ImageFont.load_default(36))
    return np.asarray(page)


def _sentence(count: int) -> dict[str, np.ndarray]:
    phonemes = np.random.default_rng(count).integers(1, 60, (1, count))
    return {"input": phonemes, "input_lengths": np.array([count]), "scales": np.float32([0, 1, 0])}


def _in_one_file(file: Path) -> Path:
    """Exporters keep the weights of a model under 2 GiB inside its file."""
    if not (whole := file.with_name("whole.onnx")).exists():
        onnx.save(onnx.load(file), whole)
    return whole


def case_of(name: str, precision: str) -> Case:
    if name == "ocr":
        return Case("ocr", "", {}, [_page(640, 3), _page(800, 2)])
    if name == "piper":
        from huggingface_hub import hf_hub_download

        return Case("session", hf_hub_download(*VOICE), {}, [_sentence(40), _sentence(77)])
    if name.startswith(("llama", "smollm2")):
        import llama

        file = llama.model_file() if name.startswith("llama") else _in_one_file(llama.model_file(_SMOLLM2, "smollm2"))
        options = {"state": "auto", "last_position": ["logits"], "precision": "fp16"}
        options |= {"quantize": "int4"} if name.endswith("int4") else {}
        steps = [llama.feeds_for(0, 32), llama.feeds_for(32, 33)]
        steps = [each | {"input_ids": each["input_ids"] % _SMOLLM2.vocabulary} for each in steps]
        return Case("compile", str(file), options, steps)
    if name in models.NAMES:
        inputs = [models.feeds(name, batch) for batch in (1, 2)]
        return Case("compile", str(models.path(name)), {"precision": precision}, inputs)
    from zoo import torch_models

    file, inputs = torch_models.with_open_batch(name, models.folder())
    return Case("compile", str(file), {"precision": precision}, inputs)


def check(case: Case, results: list[list[Any]], others: list[list[Any]] | None) -> None:
    """A decoder is too large for onnxruntime, so it is compared with the baseline."""
    if case.opener == "ocr":
        is_right = ["".join(each).replace(" ", "") for each in results] == [
            "".join(LINES[:count]).replace(" ", "") for count in (3, 2)
        ]
    else:
        is_decoder = "state" in case.options
        expected = others if is_decoder else [checks.reference(Path(case.file), feeds) for feeds in case.inputs]
        allowed = checks.TOLERANCES[case.options.get("precision", "fp32")] * (10 if case.opener == "session" else 1)
        error = checks.relative_error
        if "quantize" in case.options:  # Two versions may choose other scales, and other weights to keep in 8 bits.
            error, allowed = checks.cosine_distance, checks.COSINE_TOLERANCE
        is_right = all(error(*pair) <= allowed for pair in zip(results, expected or (), strict=False))
    if not is_right:
        sys.exit(f"error: a result of {case.file or case.opener} is wrong")


def timed(case: Case, checkout: Path, cache: Path) -> tuple[list[float], list[list[Any]], int]:
    """Returns the seconds that each result took, the results, and the bytes of host memory that were then in use."""
    paths = os.pathsep.join([str(checkout / "src"), os.environ.get("PYTHONPATH", "")])
    # NVIDIA's driver has a cache of its own.
    caches = {
        "TEXELC_CACHE_DIR": str(cache),
        "CUDA_CACHE_PATH": str(cache / "cuda"),
        "POCL_CACHE_DIR": str(cache / "pocl"),
    }
    with tempfile.TemporaryDirectory() as folder:
        (asked := Path(folder, "case")).write_bytes(pickle.dumps(tuple(case)))
        command = [
            sys.executable,
            Path(__file__).with_name("first_results.py"),
            asked,
            answer := Path(folder, "answer"),
        ]
        start = time.time()
        subprocess.run(command, check=True, env=os.environ | caches | {"PYTHONPATH": paths})
        results, resident = pickle.loads(answer.read_bytes())
    return np.diff([start, *(end for _, end in results)]).tolist(), [each for each, _ in results], resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--baseline", type=Path, metavar="FOLDER", help="another checkout of texelc")
    parser.add_argument("--precision", default="fp32", choices=("fp32", "fp16"))
    parser.add_argument("--warm", action="store_true")
    arguments = parser.parse_args()
    checkouts = [each for each in (arguments.baseline, Path(__file__).parents[1]) if each]
    for checkout, package in itertools.product(checkouts, ("src", "compiler", "dialects", "runtime")):
        compileall.compile_dir(checkout / package, quiet=1)  # An installed package has its bytecode.
    for name in arguments.cases:
        case, others, theirs = case_of(name, arguments.precision), None, None
        for checkout in checkouts:
            with tempfile.TemporaryDirectory() as cache:
                seconds, results, resident = timed(case, checkout, Path(cache))
                seconds += (
                    timed(case._replace(inputs=case.inputs[:1]), checkout, Path(cache))[0] if arguments.warm else []
                )
            check(case, results, others)
            ratios = [f" ({own / other:.2f}x)" for own, other in zip(seconds, theirs, strict=True)] if theirs else ""
            figures = zip(("first", "second", "warm"), seconds, ratios or [""] * 3, strict=False)
            line = ", ".join(f"{label} {value:.2f} s{ratio}" for label, value, ratio in figures)
            print(
                f"{name}, {'baseline' if checkout == arguments.baseline else 'now'}: {line}; {resident / 1e6:.0f} MB",
                flush=True,
            )
            others, theirs = results, seconds


if __name__ == "__main__":
    main()
