"""What the user asks of a compilation."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from texelc.runtime.common.errors import OptionError

CHOICES = {
    "precision": ("fp32", "fp16"),
    "memory": ("auto", "buffer", "texture"),
    "optimize": ("performance", "size"),
}


@dataclass(frozen=True)
class Options:
    precision: str = "fp32"
    memory: str = "auto"
    optimize: str = "performance"
    memory_budget: int | None = None
    weight_budget: int | None = None
    keep_fp32: tuple[str, ...] = ()
    """The nodes whose weights and results stay in fp32 under `precision="fp16"` or `quantize`."""
    quantize: str | None = None
    is_survey: bool = False
    """The plan is only to find which results are too large for half, all in one run."""
    batches: bool = False
    """The plan is for a batch of states."""

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise OptionError(f"{name} is {getattr(self, name)!r}: choose from {', '.join(choices)}")
        if self.quantize not in (None, "int8", "int4"):
            raise OptionError(f"quantize is {self.quantize!r}: choose from int8, int4")
        for name in ("memory_budget", "weight_budget"):
            budget = getattr(self, name)
            if budget is not None and (type(budget) is not int or not 0 <= budget < 1 << 63):
                raise OptionError(f"{name} is {budget!r}: give a number of bytes")

    def keeps(self, nodes: Iterable[str]) -> bool:
        """Tells whether `keep_fp32` names one of some nodes, or the call of a function that one is in."""
        return any(each in self.keep_fp32 for name in nodes for each in accumulate(name.split("/"), "{}/{}".format))
