"""Joins the compiler to the runtime. The compiler is imported on first use, so artifacts run without it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from texelc.interfaces.pytorch import as_onnx
from texelc.plans.cache import cached
from texelc.plans.catalogue import Catalogue
from texelc.runtime.build import programs
from texelc.runtime.common.errors import OptionError, UnsupportedError
from texelc.runtime.common.files import PathLike, as_path
from texelc.runtime.common.progress import Progress, chosen_progress
from texelc.runtime.custom import CustomOp
from texelc.runtime.format import feeds, ranges
from texelc.runtime.format.layouts import Layout, Shape
from texelc.runtime.format.pictures import Picture, settled
from texelc.runtime.format.signature import Signature
from texelc.runtime.format.target import Target
from texelc.runtime.model import Model
from texelc.runtime.opencl import description, devices

if TYPE_CHECKING:
    import onnx
    from torch.export import ExportedProgram
    from torch.onnx import ONNXProgram

    from texelc.compiler.driver import Builder

Shapes = Mapping[str, Sequence[int | range]]
_PLAIN = str | int | Picture | None


@contextmanager
def importing_compiler() -> Iterator[None]:
    """Explains a failed import on a machine that has only the runtime's dependencies."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f'compiling needs the module "{error.name}", which is not installed: '
            "install texelc with its dependencies, or compile elsewhere and load the artifact here"
        ) from None


def compile(
    source: "PathLike | bytes | onnx.ModelProto | ExportedProgram | ONNXProgram",
    device: devices.DeviceChoice = None,
    target: PathLike | Target | None = None,
    shapes: Shapes | Sequence[Shapes] | None = None,
    precision: Literal["fp32", "fp16"] = "fp32",
    memory: Literal["auto", "buffer", "texture"] = "auto",
    optimize: Literal["performance", "size"] = "performance",
    memory_budget: int | None = None,
    weight_budget: int | None = None,
    custom_ops: Sequence[CustomOp] = (),
    tuning: PathLike | None = None,
    *,
    layouts: Mapping[str, Layout] | None = None,
    keep_fp32: Sequence[str] = (),
    quantize: Literal["int8", "int4"] | None = None,
    outputs: Sequence[str] | None = None,
    state: Literal["auto"] | Mapping[str, str] | None = None,
    last_position: Sequence[str] = (),
    pictures: Mapping[str, Picture] | None = None,
    progress: Progress | None = None,
) -> Model:
    """Compiles an ONNX model: at once for `shapes` or a model of fixed shapes, and else on first use.

    Args:
        source: The path of an ONNX file, its bytes, a `ModelProto`, or PyTorch's `ExportedProgram` or `ONNXProgram`.
        device: An index, part of a platform or device name, or a pyopencl `Device` or `CommandQueue`.
            The default is `TEXELC_DEVICE`, or else the best GPU, or else a CPU.
        target: A built-in profile or the path of one. With it, compiling and saving need no driver.
        shapes: The shape of each input whose shape is open, or a list of such dicts. A size may be a `range`.
        precision: How weights and activations are stored.
        memory: Where tensors live: in textures where the target gains, nowhere, or wherever they can.
        optimize: Whether to plan for the least time or the least memory.
        memory_budget: The most `activation_bytes` allowed.
        weight_budget: The most `weight_bytes` allowed. Other weights stream from the host.
        custom_ops: The caller's own operators: `PointwiseOp`, `KernelOp` and `PythonOp`.
        tuning: The path of tuning records.
        layouts: The inputs and outputs that will be bound to padded buffers or to images.
        keep_fp32: The names of ONNX nodes that `precision="fp16"` and `quantize` leave alone.
        quantize: The type in which to store the float weights of products and embedding tables.
        outputs: The names of tensors to return in place of the model's outputs. The graph is cut there.
        state: The inputs that stay on the device, each with the output that gives its next value. "auto" pairs each
            past with its present.
        last_position: The outputs of which only the last index of axis 1 is wanted, such as a prompt's logits.
        pictures: The inputs that are to take a camera's frames, which the device converts and resizes.
        progress: Called with what is being done, how many parts are finished, and how many there are. By default, a
            long wait shows a bar on a terminal.
    """
    progress = chosen_progress(progress)
    listed = shapes if isinstance(shapes, list | tuple) else [{} if shapes is None else shapes]
    pictures, listed = settled({} if pictures is None else pictures, listed)
    if target is None or device is not None:
        device = devices.select(device)
    is_open = any(None in each.size for each in pictures.values())
    compiler = open_compiler(
        source,
        chosen_target(target, device),
        builder=None if device is None else partial(programs.building_early, devices.select(device).device),
        precision=precision,
        memory=memory,
        optimize=optimize,
        memory_budget=memory_budget,
        weight_budget=weight_budget,
        custom_ops=custom_ops,
        tuning=None if tuning is None else as_path(tuning),
        keep_fp32=keep_fp32,
        quantize=quantize,
        outputs=outputs,
        state=state,
        last_position=last_position,
        pictures=pictures,
    )
    signature = compiler.signature
    catalogue = Catalogue(signature, compiler, declared=checked_layouts(signature, layouts), progress=progress)
    for each in _shapes_to_prepare(signature, listed, is_asked_for=shapes is not None and not is_open):
        catalogue.prepare(each)
    return Model(catalogue, device, memory_budget)


def open_compiler(source: Any, target: Target, builder: "Builder | None" = None, **options: Any) -> Any:
    """Returns a compiler that takes its plans from the disk cache, unless the caller's own code takes part.

    If the real compiler has to start, it hands its kernels to `builder` as it makes them.
    """
    source = as_onnx(source)

    def start(model: Any) -> Any:
        with importing_compiler():
            from texelc.compiler.driver import Compiler

        compiler = Compiler(model, target, **options)
        compiler.builder = builder or compiler.builder
        return compiler

    settings = {name: each for name, each in options.items() if name != "tuning"}
    if settings.pop("custom_ops", ()) not in ((), []) or not all(map(_is_plain, settings.values())):
        return start(source)
    return cached(source, start, (target, settings), options.get("tuning"))


def _is_plain(value: object) -> bool:
    """Returns whether `repr` says all there is to know about a value."""
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN)


def chosen_target(target: PathLike | Target | None, device: devices.DeviceChoice) -> Target:
    """The target that is named, or else the device's."""
    from texelc.compiler.settings import targets

    if target is None:
        return description.describe(devices.select(device).device)
    if not isinstance(target, str | os.PathLike | Target):
        raise OptionError(f"target must be the name of a built-in profile or a path, not {target!r:.80}")
    return target if isinstance(target, Target) else targets.resolve(target)


def checked_layouts(signature: Signature, layouts: Mapping[str, Layout] | None) -> dict[str, Layout]:
    if layouts is None:
        return {}
    given = signature.without_state()
    feeds.check_known(layouts, (*given.inputs, *given.outputs), "port")
    for name, layout in layouts.items():
        if not isinstance(layout, Layout):
            raise OptionError(f'the layout of "{name}" must be a Strided, Padded or Texture, not {layout!r}')
    return dict(layouts)


def _shapes_to_prepare(signature: Signature, listed: Sequence[Shapes], is_asked_for: bool) -> list[dict[str, Shape]]:
    """Unless it `is_asked_for`, a model with an open size that nothing gives is compiled on first use."""

    def is_complete(shapes: Shapes) -> bool:
        return all(
            each.optional or each.name in shapes or feeds.known_shape(each, {}) is not None for each in signature.inputs
        )

    return [ranges.completed(signature, each) for each in listed if is_asked_for or is_complete(each)]
