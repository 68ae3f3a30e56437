"""Counts what reaches pyopencl, independently of texelc's own bookkeeping.

with counting() as calls:
    binding.run()
assert calls.transfers == [] and calls.allocations == []
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyopencl as cl
import pytest

from texelc.runtime.execute.replay import Replay

_TRANSFERS = (
    "enqueue_copy",
    "enqueue_fill",
    "enqueue_fill_buffer",
    "enqueue_fill_image",
    "enqueue_map_buffer",
    "enqueue_map_image",
    "enqueue_migrate_mem_objects",
)
_ORDERING = ("enqueue_marker", "enqueue_barrier")


@dataclass(frozen=True)
class Allocation:
    size: int
    image: bool
    constant: bool
    """Filled as it is created, as a resident weight is."""


@dataclass
class Calls:
    launches: list[str] = field(default_factory=list)
    """The name of each kernel that was launched."""
    transfers: list[str] = field(default_factory=list)
    """The name of each read, write, copy, fill and map call."""
    ordering: list[str] = field(default_factory=list)
    """Markers and barriers."""
    allocations: list[Allocation] = field(default_factory=list)
    """Buffers and images with memory of their own."""
    views: int = 0
    """Sub-buffers, and images over buffers."""
    builds: int = 0
    """Programs built, from source or from a binary."""
    arguments: int = 0
    """Kernel arguments set."""

    def allocated(self, *, constant: bool) -> int:
        return sum(each.size for each in self.allocations if each.constant == constant)

    def only_launched(self) -> bool:
        """Whether nothing was moved, allocated, built or bound."""
        return not (self.transfers or self.allocations or self.views or self.builds or self.arguments)

    def nothing_enqueued(self) -> bool:
        return not (self.launches or self.transfers or self.ordering)


@contextmanager
def counting() -> Iterator[Calls]:
    calls = Calls()

    def created(memory, *_):
        if memory.associated_memobject is not None:
            calls.views += 1
            return
        if memory.flags & cl.mem_flags.ALLOC_HOST_PTR:  # pinned memory of the host
            return
        image = isinstance(memory, cl.Image)
        size = memory.width * memory.height * memory.element_size if image else memory.size
        calls.allocations.append(Allocation(size, image, bool(memory.flags & cl.mem_flags.COPY_HOST_PTR)))

    class CountedBuffer(cl.Buffer):
        """The bindings would not call a patched `__init__` of the class itself."""

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            created(self)

    def increment(name):
        return lambda *_: setattr(calls, name, getattr(calls, name) + 1)

    with pytest.MonkeyPatch.context() as patch:

        def watch(owner, name, record):
            original = getattr(owner, name)

            def watched(*args, **kwargs):
                result = original(*args, **kwargs)
                record(*args)
                return result

            patch.setattr(owner, name, watched)

        watch(
            cl,
            "enqueue_nd_range_kernel",
            lambda _, kernel, *rest: calls.launches.append(kernel.function_name),
        )
        for name in _TRANSFERS:
            watch(cl, name, lambda *_, name=name: calls.transfers.append(name))
        for name in _ORDERING:
            watch(cl, name, lambda *_, name=name: calls.ordering.append(name))
        watch(cl.Image, "__init__", created)
        watch(cl.Buffer, "get_sub_region", increment("views"))
        watch(cl._cl._Program, "_build", increment("builds"))
        watch(cl.Kernel, "set_arg", increment("arguments"))
        watch(cl.Kernel, "_set_arg_buf", increment("arguments"))
        patch.setattr(cl, "Buffer", CountedBuffer)
        # On a GPU, launches would go round pyopencl.
        unset = property(lambda _: None, lambda replay, value: vars(replay).update(_enqueue=value))
        patch.setattr(Replay, "_enqueue", unset, raising=False)
        yield calls
