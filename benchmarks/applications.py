"""Times whole detectors and a Piper voice against onnxruntime, with `Model.run` and its transfers.

    python benchmarks/applications.py --detectors FOLDER --voice en_US-ljspeech-medium.onnx

`zoo/detectors.py` fills the folder. The voice runs from one artifact, with its noise turned off.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import checks
import numpy as np
import race
from zoo import detectors

import texelc

CONTRASTS = {"yolo11n": (0, 0.8, 1), "ssdlite": (0, 1, 2), "mask-rcnn": (0, 1.3, 2)}
"""These give no boxes, a few and many."""
PHONEMES = 21, 77, 200
TOLERANCE = 1e-3

Arrays = list[np.ndarray]


def unordered_error(outputs: Arrays, expected: Arrays) -> float:
    """Matches each box with the nearest expected one, since boxes of almost equal scores may change places."""
    errors = [0.0]
    for own, wanted in zip(outputs, expected, strict=True):
        if own.shape != wanted.shape:
            return np.inf
        rows, others = (each.reshape(-1, *each.shape[-1:]) if each.ndim == 3 else each for each in (own, wanted))
        for row in rows:
            nearest = np.abs(others - row).reshape(len(others), -1).max(axis=1).min()
            errors.append(nearest / max(np.abs(others).max(), 1))
    return float(np.max(errors))


def against_onnxruntime(model: texelc.Model, file: Path, feeds: dict, error: Callable, seconds: float) -> str:
    theirs = partial(checks.session(file, checks.HOST_THREADS).run, None, feeds)
    expected = theirs()
    runs = {"texelc": lambda: list(model.run(feeds).values()), "onnxruntime": theirs}
    entries = {name: partial(race.Contender, run, run) for name, run in runs.items()}
    ours, peer = race.race(entries, partial(error, expected=expected), lambda _: TOLERANCE, seconds).values()
    timing = ours.failure or f"{ours.over(peer):.2f}x of {peer.milliseconds:.1f} ms"
    return f"{np.count_nonzero(expected[0].any(axis=-1)) if error is unordered_error else expected[0].size}: {timing}"


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("--detectors", type=Path, metavar="FOLDER")
    parser.add_argument("--voice", type=Path, metavar="FILE")
    arguments = race.parse_arguments(parser)
    print(race.describe(arguments.device), flush=True)
    for name, contrasts in CONTRASTS.items() if arguments.detectors else ():
        model = texelc.compile(file := arguments.detectors / f"{name}.onnx", arguments.device)
        for contrast in contrasts:
            feeds = {"images": detectors.picture(name, contrast)}
            print(
                name,
                "with boxes",
                against_onnxruntime(model, file, feeds, unordered_error, arguments.seconds),
                flush=True,
            )
    if arguments.voice:
        with tempfile.TemporaryDirectory() as folder:
            shapes = {"input": (1, range(1, 1025)), "scales": (3,)}
            texelc.compile(arguments.voice, arguments.device, shapes=shapes).save(
                artifact := Path(folder, "voice.texelc")
            )
            model = texelc.load(artifact, arguments.device)
            for count in PHONEMES:
                feeds = {
                    "input": np.random.default_rng(count).integers(1, 60, (1, count)),
                    "input_lengths": np.array([count]),
                }
                feeds["scales"] = np.float32([0, 1, 0])
                line = against_onnxruntime(model, arguments.voice, feeds, checks.relative_error, arguments.seconds)
                print("voice with samples", line, flush=True)
    return 0


if __name__ == "__main__":
    race.exit_with(main)
