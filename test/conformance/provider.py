"""Runs ONNX's operator cases in onnxruntime, with texelc's provider in front of the CPU's.

Exits with 1 if a case that passes on the CPU provider alone does not pass then. The cases are so small that the
provider would take few of them, so its cost test is off unless `--cost-test` is given.
"""

import argparse
import logging
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

sys.path.insert(0, str(Path(__file__).parents[1]))
from conformance.run import _compare, load_cases
from support.provider import CPU, NAME, session

from texelc.interfaces.tensors import array_at


def _feed(value):
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(value, onnx.TensorProto.BFLOAT16)
    return value


def _results(running, inputs):
    feeds = dict(zip((port.name for port in running.get_inputs()), map(_feed, inputs), strict=True))
    if not any("bfloat16" in port.type for port in running.get_outputs()):
        return running.run(None, feeds)
    # onnxruntime makes no arrays of that type.
    values = {
        name: x if isinstance(x, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()
    }
    return [
        array_at(y.data_ptr(), onnx.helper.tensor_dtype_to_np_dtype(y.element_type()), y.shape()).copy()
        for y in running.run_with_ort_values(None, values)
    ]


def _check(actual, expected, case):
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            _check(*pair, case)
    elif expected is None:
        assert actual is None
    else:
        array = onnx.numpy_helper.to_array(expected) if isinstance(expected, onnx.TensorProto) else np.asarray(expected)
        _compare(actual, array.astype(object) if array.dtype.kind == "U" else array, case)


def _passing(start, case):
    """Returns a session once it has passed a case."""
    running = start(case.model.SerializeToString())
    for inputs, outputs in case.data_sets:
        _check(_results(running, inputs), outputs, case)
    return running


class _Warnings(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += record.levelno >= logging.WARNING


def outcome_of(case, take_small_parts=True):
    """Returns who ran a case, or what went wrong, with any details."""
    (quiet := ort.SessionOptions()).log_severity_level = 4
    quiet.intra_op_num_threads = 1
    try:
        _passing(lambda model: ort.InferenceSession(model, quiet, [CPU], enable_fallback=0), case)
    except Exception:
        return "fail on the CPU provider", ""
    (log := logging.getLogger("texelc.provider")).addHandler(warnings := _Warnings())
    try:
        running = _passing(lambda model: session(model, take_small_parts=take_small_parts), case)
    except Exception as error:
        return "FAIL", " ".join(str(error).split())[:400]
    finally:
        log.removeHandler(warnings)
    providers = {each.ep_name for each in running.get_provider_graph_assignment_info()}
    if warnings.count:
        return "moved to the CPU when the compiler refused them", ""
    return {frozenset([NAME]): "taken whole", frozenset([NAME, CPU]): "taken in part"}.get(
        frozenset(providers), "left"
    ), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases that match")
    parser.add_argument("--cost-test", action="store_true", help="leave small parts to the CPU, as by default")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every case, not only the failures")
    arguments, counts = parser.parse_args(), Counter()
    for name, case in load_cases().items():
        if re.search(arguments.pattern, name):
            verdict, detail = outcome_of(case, not arguments.cost_test)
            counts[verdict] += 1
            if arguments.verbose or verdict == "FAIL":
                print(f"{verdict}: {name} {detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()) or "no case matches")
    return int(not counts or "FAIL" in counts)


if __name__ == "__main__":
    sys.exit(main())
