"""What a model declares, whatever its plans: its inputs and outputs, its state and its metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from texelc.runtime.format.pictures import Picture


@dataclass(frozen=True)
class Declared:
    """An input or output as the ONNX model declares it. A dimension is a size, a symbol or unknown."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None
    optional: bool = False
    """An input that is also an initializer: the model has a default for it."""
    picture: Picture | None = None
    """This input takes such frames, in place of the tensor that the model declares."""


@dataclass(frozen=True)
class Metadata:
    """What an ONNX file says about itself. The fields have the names that onnxruntime gives them."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Carried:
    """An input that gets what an output held after the run before."""

    input: str
    output: str
    axis: int | None = None
    """It starts with no rows along this axis. Without one, it starts as zeros."""
    grows: bool = False
    """Each run adds rows along `axis`. That axis is stored outermost, so no row ever moves."""
    recurs: bool = False
    """It is computed from earlier state in some other way, so it cannot be taken back."""
    journal: tuple[str, ...] = ()
    """If a plan may write over its old rows, these two hidden outputs undo that after a run that fails.

    The first has the rows as they were, in equally long runs. The second has the element at which each run starts.
    """

    @property
    def has_rows(self) -> bool:
        """Tells whether its length along `axis` follows from earlier runs, unlike that of a cache written once."""
        return self.grows or (self.recurs and self.axis is not None)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    metadata: Metadata | None = field(default=None, compare=False)
    state: tuple[Carried, ...] = ()

    @property
    def state_outputs(self) -> set[str]:
        return {name for each in self.state for name in (each.output, *each.journal)}

    def without_state(self) -> "Signature":
        """Returns the inputs and outputs that the caller deals with."""
        inputs, outputs = {each.input for each in self.state}, self.state_outputs
        return Signature(
            tuple(each for each in self.inputs if each.name not in inputs),
            tuple(each for each in self.outputs if each.name not in outputs),
            self.metadata,
        )
