"""Quantises a float model with onnxruntime's own tools, as a user would."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from onnxruntime import quantization


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[dict[str, np.ndarray]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def static(source: Path, to: Path, feeds: Iterable[dict[str, np.ndarray]], form: str, bits: int = 8) -> None:
    """Writes the "qdq" or "qoperator" form, with a scale for each channel of a weight and unsigned activations.

    Weights of 7 bits are what onnxruntime advises for an x86 CPU without VNNI, where its sums of 8 bits saturate.
    """
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            folded = Path(folder, "folded.onnx")
            quantization.quant_pre_process(source, folded, skip_symbolic_shape=True)
            quantization.quantize_static(
                folded,
                to,
                _Feeds(feeds),
                quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator,
                per_channel=True,
                reduce_range=bits == 7,
                activation_type=quantization.QuantType.QUInt8,
            )
    finally:
        logging.disable(logging.NOTSET)
