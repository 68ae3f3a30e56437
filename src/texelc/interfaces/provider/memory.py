"""The memory that onnxruntime sees as the provider's device.

onnxruntime names a tensor by an address, and adds offsets to addresses, but an OpenCL buffer has none. So each block
is host memory. A run's result, on the device or in an array, may stand in for a block's contents, whose pages are then
never touched. Whatever reads the block in another way first gets the elements copied there.
"""

import ctypes
import math
from dataclasses import dataclass

import numpy as np

from texelc.interfaces.provider import c_api
from texelc.interfaces.provider.device_tensors import LEAST_BYTES, Buffers, DeviceTensor, Tensor
from texelc.interfaces.tensors import array_at
from texelc.runtime.common import forks
from texelc.runtime.format.layouts import Shape

_ALIGNMENT = 64

_libc = ctypes.PyDLL(None)
_libc.aligned_alloc.argtypes, _libc.aligned_alloc.restype = [ctypes.c_size_t] * 2, ctypes.c_size_t
_libc.free.argtypes, _libc.free.restype = [ctypes.c_size_t], None


@dataclass(slots=True)
class Usage:
    """It notes what became of an output, so that the next run can put that where it is likely to be wanted."""

    went_to_host: bool = False


@dataclass(slots=True)
class _Block:
    size: int
    tensor: Tensor | None = None
    """This holds the tensor at the block's start."""
    is_stale: bool = False
    """The host memory lacks the elements of `tensor`."""
    was_read: bool = False
    """A run has read the block since it was last written."""
    usage: Usage | None = None
    """This belongs to the output that the block holds."""


_blocks: dict[int, _Block] = c_api.forever({})


def allocate(size: int) -> int:
    """Returns the address of a new block, or 0 if there is no room."""
    if address := _libc.aligned_alloc(_ALIGNMENT, size + _ALIGNMENT - size % _ALIGNMENT):
        _blocks[address] = _Block(size)
    return address


def free(address: int) -> None:
    if address in _blocks and not forks.driver_inherited():  # A parent's buffers are not the child's to free.
        del _blocks[address]
        _libc.free(address)


def _block_around(address: int) -> tuple[int, _Block | None]:
    """Returns the start of the block that holds an address, and the block. The caller's own memory is in none."""
    if block := _blocks.get(address):
        return address, block
    holding = ((start, each) for start, each in _blocks.copy().items() if start < address < start + each.size)
    return next(holding, (address, None))


def _write(address: int, tensor: Tensor) -> None:
    """Copies a tensor into host memory."""
    if isinstance(tensor, np.ndarray):
        array_at(address, tensor.dtype, tensor.shape)[...] = tensor
    else:
        tensor.read_into(array_at(address, tensor.dtype, tensor.shape))


def _bring_to_host(start: int, block: _Block) -> None:
    if block.is_stale and block.tensor is not None:
        _write(start, block.tensor)
        block.is_stale = False


def _held(address: int, size: int) -> Tensor | None:
    """Returns the tensor that holds just these bytes. If there is none, it brings the host memory up to date."""
    start, block = _block_around(address)
    if block is None or (tensor := block.tensor) is None:
        return None
    if start == address and size == math.prod(tensor.shape) * tensor.dtype.itemsize:
        return tensor
    _bring_to_host(start, block)
    return None


def _about_to_write(address: int, size: int) -> _Block | None:
    """Makes the host memory the only copy of a block. Returns the block, if it starts at the address."""
    start, block = _block_around(address)
    if block is None:
        return None
    if start != address or size < block.size:
        _bring_to_host(start, block)
    block.tensor, block.is_stale, block.was_read, block.usage = None, False, False, None
    return block if start == address else None


def load(address: int, dtype: np.dtype, shape: Shape, buffers: Buffers | None) -> Tensor:
    """Returns an input of a run. With `buffers`, one that is read a second time moves to the device and stays there."""
    block, size = _blocks.get(address), math.prod(shape) * dtype.itemsize
    if size and (tensor := _held(address, size)) is not None and block:
        is_same = isinstance(tensor, DeviceTensor) and (tensor.shape, tensor.dtype) == (shape, dtype)
        if is_same and (buffers or block.is_stale):
            return tensor
        _bring_to_host(address, block)
    array = array_at(address, dtype, shape)
    if buffers and block and size == block.size >= LEAST_BYTES:
        if block.was_read:
            block.tensor = uploaded = buffers.upload(array)
            return uploaded
        block.was_read = True
    return array


def store(address: int, tensor: Tensor, usage: Usage | None) -> None:
    """Writes an output of a run. With `usage`, the tensor stays where it is, and nothing may change it."""
    if not (size := math.prod(tensor.shape) * tensor.dtype.itemsize):
        return
    if block := _about_to_write(_checked(address), size):
        block.usage = usage
    if block is None or usage is None:
        _write(address, tensor)
    else:
        block.tensor, block.is_stale = tensor, True


def copy(to: int, source: int, size: int, *, to_device: bool, from_device: bool) -> None:
    """Copies the bytes of a tensor for onnxruntime."""
    if not size or to == source:
        return
    if not to_device and (block := _blocks.get(source)) and block.usage:
        block.usage.went_to_host = True
    if from_device and (tensor := _held(_checked(source), size)) is not None:
        if to_device:
            store(to, tensor, Usage())
        else:
            _write(_checked(to), tensor)
        return
    if to_device:
        _about_to_write(to, size)
    ctypes.memmove(_checked(to), source, size)


def _checked(address: int) -> int:
    if not address:
        raise MemoryError("there is no room for a tensor")
    return address
