"""The process that startup.py times. It uses only texelc's public names, so an older checkout can run it too.

It reads a pickled case, and writes a pickle of when each result came, of the results, and of its resident memory.
"""

import pickle
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import texelc


def opened(opener: str, file: str, options: dict[str, Any]) -> Callable[[Any], list[Any]]:
    if opener == "ocr":
        from rapidocr_onnxruntime import RapidOCR
        from rapidocr_onnxruntime.utils import infer_engine

        infer_engine.InferenceSession = texelc.InferenceSession
        reader = RapidOCR()
        return lambda page: [line[1] for line in reader(page)[0]]
    if opener == "session":
        session = texelc.InferenceSession(file, **options)
        return lambda feeds: session.run(None, feeds)
    model = texelc.load(file) if opener == "load" else texelc.compile(file, **options)
    state = {"state": model.new_state()} if model.has_state else {}
    return lambda feeds: list(model.run(feeds, **state).values())


if __name__ == "__main__":
    opener, file, options, inputs = pickle.loads(Path(sys.argv[1]).read_bytes())
    run = opened(opener, file, options)
    results = [(run(each), time.time()) for each in inputs]
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    Path(sys.argv[2]).write_bytes(pickle.dumps((results, resident)))
