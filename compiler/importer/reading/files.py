"""Reads ONNX files in any of their formats, and the tensors inside and beside them."""

import codecs
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from texelc.compiler.importer.reading.limits import MAX_FOLDED, checked_shape
from texelc.dialects.types import DTYPES
from texelc.runtime.common import mapped
from texelc.runtime.common.errors import ModelError, UnsupportedError

_MAX_FILE = 2**31
"""Protobuf's own limit."""
_SPILLED: dict[int, int] = {
    onnx.TensorProto.FLOAT: 4,
    onnx.TensorProto.FLOAT16: 2,
    onnx.TensorProto.INT8: 1,
    onnx.TensorProto.UINT8: 1,
}
"""These are the usual types of weights, with their sizes."""
_LEAST_SPILLED = 1 << 16
_MAX_BRACKETS = 200
_MAX_REREADS = 4
"""How many times its own size may be read from a data file, whose tensors may overlap."""
_OTHER_FORMATS = {
    b"GGUF": ("a GGUF file", "export the original model to ONNX, with optimum or onnxruntime-genai's model builder"),
    b"ORTM": ("in onnxruntime's ORT format", "pass the .onnx file that it was made from"),
    b"TFL3": ("a TensorFlow Lite model", "convert it, as with `python -m tf2onnx.convert --tflite`"),
}
"""By its magic number, what each is and how to get an ONNX file in its place."""


def text(name: str | bytes) -> str:
    """Protobuf hands back bytes where a string is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def dtype_name(code: int) -> str:
    """The numpy name of an ONNX element type."""
    if code == onnx.TensorProto.STRING:
        return "string"
    try:
        return helper.tensor_dtype_to_np_dtype(code).name
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None


def _refuse_other_formats(start: bytes, label: str) -> None:
    """Names a model of another runtime, from the first bytes of its file.

    A FlatBuffers file gives its kind after a small offset. ONNX never starts so, though it may have a name there.
    """
    found = _OTHER_FORMATS.get(start[4:8]) if start[2:4] == bytes(2) else None
    if found := _OTHER_FORMATS[b"GGUF"] if start.startswith(b"GGUF") else found:
        raise UnsupportedError(f"{label} is {found[0]}, and texelc reads only ONNX: {found[1]}")


def read_model(path: Path) -> onnx.ModelProto:
    try:
        if path.is_file():
            with path.open("rb") as file:
                _refuse_other_formats(file.read(8), str(path))
        if path.is_dir() or path.stat().st_size > _MAX_FILE:
            raise ModelError(f"{path} is not an ONNX file: it is a folder, or larger than 2 GiB")
        return parse_model(path.read_bytes(), str(path))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def parse_model(data: bytes, label: str) -> onnx.ModelProto:
    """The content decides the format, whatever the file is called."""
    _refuse_other_formats(data, label)
    reason, data = "it holds no graph", data.removeprefix(codecs.BOM_UTF8)
    for form in _formats(data):
        try:
            with warnings.catch_warnings(action="ignore"):
                model = onnx.load_model_from_string(data, form)
        except Exception as error:  # The four parsers' errors share no other base.
            message = text(error.args[0]) if error.args and isinstance(error.args[0], bytes) else str(error)
            reason = message.strip().partition("\n")[0][:200]
        else:
            if model.HasField("graph"):
                return model
    if data.startswith(b"version https://git-lfs"):
        reason = "it is a Git LFS pointer, so run `git lfs pull`"
    raise ModelError(f"{label} is not an ONNX model, or is damaged: {reason}")


def _formats(data: bytes) -> Iterator[str]:
    """Those to try. Text is slow to parse, so a large file of other text must not get that far."""
    yield "protobuf"
    start = data[:4096].lstrip()[:1]
    if not b" " < start <= b"~" or not (b"opset_import" in data or b"opsetImport" in data):
        return
    if start in b"<#" and _bracket_depth(data) <= _MAX_BRACKETS:
        yield "onnxtxt"
    if start != b"<":
        yield "json" if start == b"{" else "textproto"


def _bracket_depth(data: bytes) -> int:
    """The parser of ONNX's text syntax recurses in C++, where too deep a nest is a crash."""
    brackets = np.frombuffer(data.translate(None, bytes(set(range(256)) - set(b"{()}"))), np.uint8)
    steps = np.where((brackets == ord("{")) | (brackets == ord("(")), np.int8(1), np.int8(-1))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def _decoded(data: bytes | memoryview, shape: tuple[int, ...], code: int) -> np.ndarray:
    """Numbers of numpy's own types stay where they lie."""
    if dtype_name(code) in DTYPES:
        return np.frombuffer(data, dtype_name(code)).reshape(shape)
    return numpy_helper.to_array(onnx.TensorProto(dims=shape, data_type=code, raw_data=bytes(data)))


class TensorReader:
    """Decodes tensors into read-only arrays. `path` is the model's file, if it has one.

    If the `weights` inside that file are large, they go to a mapped file, and leave the host's memory after each use.
    """

    def __init__(self, path: Path | None = None, weights: Iterable[onnx.TensorProto] = ()) -> None:
        self._path = path
        inside = (each for each in weights if each.HasField("raw_data") and each.data_type in _SPILLED)
        self._spill = mapped.Spill(
            min(_MAX_FILE, sum(prod(each.dims) * _SPILLED[each.data_type] + mapped.ALIGNMENT for each in inside))
        )
        self._bytes_read: Counter[Path] = Counter()
        self.mapped: dict[Path, mapped.MappedFile] = {}
        self._sparse_elements = 0
        self.elements = 0
        """Of all tensors so far."""

    @property
    def data_files(self) -> list[Path]:
        return sorted(self._bytes_read)

    def dense(self, tensor: onnx.TensorProto) -> np.ndarray:
        label = f'the tensor "{text(tensor.name)}"'
        shape, dtype = checked_shape(tensor.dims), dtype_name(tensor.data_type)
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                array = _decoded(self._external(tensor, label), shape, tensor.data_type)
            else:
                array = numpy_helper.to_array(tensor)
                if array.nbytes >= _LEAST_SPILLED and tensor.data_type in _SPILLED:
                    array = np.frombuffer(
                        self._spill.moved(array.reshape(-1).view(np.uint8).data), array.dtype
                    ).reshape(shape)
        except (ValueError, TypeError, IndexError) as error:
            raise ModelError(f"{label} does not hold the data of a {dtype}{list(shape)}: {error}") from error
        self.elements += array.size
        array.flags.writeable = False
        return array

    def sparse(self, tensor: onnx.SparseTensorProto) -> np.ndarray:
        shape, values, indices = checked_shape(tensor.dims), self.dense(tensor.values), self.dense(tensor.indices)
        label = f'the sparse tensor "{text(tensor.values.name)}"'
        self._sparse_elements += prod(shape)
        if self._sparse_elements > 16 * MAX_FOLDED + 100 * self.elements:
            raise UnsupportedError(f"{label} of shape {list(shape)} is too large to expand: store it densely")
        array = np.zeros(shape, values.dtype)
        try:
            (array.reshape(-1) if indices.ndim == 1 else array)[tuple(np.atleast_2d(indices.T))] = values
        except (ValueError, IndexError) as error:
            raise ModelError(f"{label} is invalid: {error}") from error
        array.flags.writeable = False
        return array

    def _external(self, tensor: onnx.TensorProto, label: str) -> bytes | memoryview:
        fields = {entry.key: text(entry.value) for entry in tensor.external_data}
        location = fields.get("location", "")
        try:
            file = self._locate(location, label)
            size, offset = file.stat().st_size, int(fields.get("offset") or 0)
            most = prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            length = int(fields.get("length") or min(most, size - offset))
            if not (0 <= offset <= offset + length <= size and length <= most):
                raise ModelError(f"{label} cannot be the {length} bytes at {offset} of {file} ({size} bytes)")
            self._bytes_read[file] += length
            if self._bytes_read[file] > _MAX_REREADS * size + MAX_FOLDED:
                raise ModelError(f"{label} and others use the same bytes of {file} over and over")
            if size >= mapped.LEAST_BYTES:
                if file not in self.mapped:
                    self.mapped[file] = mapped.MappedFile.of(file)
                return memoryview(self.mapped[file])[offset : offset + length]
            with file.open("rb") as stream:
                stream.seek(offset)
                return stream.read(length)
        except OSError as error:
            raise ModelError(f'cannot read the external data "{location}" of {label}: {error}') from error

    def _locate(self, location: str, label: str) -> Path:
        if self._path is None:
            raise ModelError(f'{label} keeps its data in the file "{location}": pass the model by its path')
        # A model spells its files in UTF-8, whatever the locale of the process that reads it.
        file = (self._path.parent / os.fsdecode(location.encode())).resolve()
        # In a download cache, the model and its data are both links into one other folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        if not any(map(file.is_relative_to, folders)):
            raise ModelError(f'the external data "{location}" of {label} lies outside the model\'s folder')
        if not file.is_file():
            raise ModelError(f"the external data of {label} is missing: there is no file {file}")
        return file
