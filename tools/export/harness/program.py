"""Joins the parts of `harness.data`, and writes the constants of `harness.c`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from texelc import __version__
from texelc.runtime import reports
from texelc.runtime.build.trials import HOPELESS
from texelc.runtime.format.target import Target
from texelc.tools.export.harness import trials
from texelc.tools.export.harness.bundle import Bundle, Words, listed
from texelc.tools.export.kernels import FEATURE_TESTS
from texelc.tools.export.ownership import HARNESS_HEADING
from texelc.tools.export.text import Checksum, literal, template


@dataclass(frozen=True)
class Tuning:
    """These are the problems to tune, and the rules of the tuner."""

    words: Words
    most_trials: int = 0
    """No problem has more trials."""
    noise: float = 1.0


@dataclass(frozen=True)
class Harness:
    bundle: Bundle
    target: Target
    expected_run: Sequence[Words]
    tuning: Tuning

    def write(self, source: BinaryIO, data: BinaryIO, name: str, model_key: str) -> None:
        bundle, tasks, checksum = self.bundle, self.tuning.words[0], Checksum()
        sections = trials.queries_words(bundle), trials.probes_words(bundle, self.target), *self.expected_run
        for piece in bundle.pieces(listed([*sections, self.tuning.words])):
            data.write(piece)
            checksum.add(np.frombuffer(piece, "<u8"))
        start = {"format": reports.FORMAT, "version": reports.VERSION, "texelc": __version__, "model": name}
        start |= {"exported_for": self.target.name, "probes_kind": self.target.kind}
        constants = {
            "HARNESS_KEY": model_key,
            "BUNDLE_BYTES": f"{checksum.size}u",
            "BUNDLE_CHECKSUM": f"{checksum.value:#x}ull",
            "TASK_COUNT": tasks,
            "TRIAL_PLACES": f"(uint64_t){max(1, tasks * self.tuning.most_trials)}",
            "NOISE": self.tuning.noise,
            "HOPELESS": HOPELESS,
            "AVX2_TEST": f"({FEATURE_TESTS['x86_avx2']})",
            "VNNI_TEST": f"({FEATURE_TESTS['x86_vnni']})",
            "REPORT_START": literal(json.dumps(start).removesuffix("}")),
        }
        stages = template("harness_model.c", name) + template("harness_trials.c", name)
        defines = "".join(f"#define {key} {value}\n" for key, value in constants.items())
        text = template("harness.c", name).replace("@STAGES@", stages).replace("@CONSTANTS@", defines)
        usage = f" It checks, times and tunes {name} on a board. Build: cc -O2 harness.c -o harness -ldl */\n"
        source.write((HARNESS_HEADING + usage + text).encode("ascii"))
