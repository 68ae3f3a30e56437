"""The device memory that the specialisations of one model share."""

import secrets
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import pyopencl as cl

from texelc.runtime.build import requirements
from texelc.runtime.build.alternatives import Chooser
from texelc.runtime.common.errors import DeviceError
from texelc.runtime.common.mapped import trim_heap
from texelc.runtime.common.progress import Progress
from texelc.runtime.common.threads import in_threads
from texelc.runtime.format import general, steps
from texelc.runtime.format.files.artifact import weight_data
from texelc.runtime.format.layouts import image_bytes
from texelc.runtime.format.plan import Arena, ImageSpec, Plan, Weight
from texelc.runtime.opencl import description, devices, host_memory, images
from texelc.runtime.opencl.buffers import allocate

Slot = tuple[Hashable, int]
"""A kind of arena or image, and a position among those of that kind. Plans share memory slot by slot."""

Block = Arena | ImageSpec

_PACKED_AT_ONCE = 128 << 20
"""So many bytes of weights are being packed at a time. Their temporaries take a few times as much host memory."""
_PACKERS = 4
"""So many threads pack a weight each. The allocator keeps up to 64 MiB for each of them."""


class Tenant(Protocol):
    """Something whose kernels point into the workspace."""

    blocks: tuple[Block, ...]
    """These are the arenas and then the images that it needs at present."""

    def attach(self) -> object: ...

    def detach(self) -> None: ...


@dataclass
class Held:
    """A weight on the device, or on the host if it is streamed. It is freed with its last holder."""

    data: cl.MemoryObject | np.ndarray | None


class Workspace:
    def __init__(self, queue: cl.CommandQueue, memory_budget: int | None = None) -> None:
        self.queue = queue
        self.context = queue.context
        """Held here because Intel's runtime destroys a context that only a queue refers to."""
        self.target = description.describe(queue.device)
        self.chooser = Chooser(queue, self.target)
        self.budget = memory_budget
        self.draws, self.entropy = 0, secrets.randbits(32)
        """Random ops draw from these, in whichever plan they run."""
        self._blocks: dict[Slot, Block] = {}
        self._memory: dict[Slot, cl.MemoryObject | None] = {}
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self._weights: weakref.WeakValueDictionary[tuple[Weight, bool], Held] = weakref.WeakValueDictionary()

    @cached_property
    def upload_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.context, self.queue.device)

    @property
    def activation_bytes(self) -> int:
        return sum(map(activation_bytes, self._blocks.values()))

    def check(self, plan: Plan, sizes: general.Sizes | None = None) -> None:
        """Refuses a plan that needs more than the device has: at these sizes, or else even at its least."""
        leaves = steps.leaves_of(plan)
        exact = (general.exact_at(leaf, {**general.least_sizes(leaf), **(sizes or {})}) for leaf in leaves)
        memory = self.queue.device.global_mem_size
        if missing := [need for leaf in exact for need in requirements.lacking(leaf, self.target, memory)]:
            needs = "".join(f"\n  {need}" for need in dict.fromkeys(missing))
            raise DeviceError(
                f'{devices.label(self.queue.device)} cannot run this plan for "{plan.target}". '
                f"Compile the model for this device, which lacks:{needs}"
            )

    def hold(
        self, wanted: Mapping[tuple[Weight, bool], Callable[[], np.ndarray]], progress: Progress | None = None
    ) -> dict[tuple[Weight, bool], Held]:
        """Returns some weights, each of which says whether it stays on the host. New ones are packed on all cores."""
        held = {key: found for key in wanted if (found := self._weights.get(key)) is not None}
        missing = sorted((key for key in wanted if key not in held), key=lambda key: -key[0].size)
        arrays = in_threads(
            lambda key: weight_data(key[0], wanted[key]), missing, lambda key: key[0].size, _PACKED_AT_ONCE, _PACKERS
        )
        with closing(arrays):
            for done, (weight, on_host) in enumerate(missing, 1):
                place = (
                    partial(host_memory.quick_to_upload, self.upload_queue)
                    if on_host
                    else partial(self._upload, weight)
                )
                held[weight, on_host] = self._weights[weight, on_host] = Held(place(next(arrays)))
                if progress is not None:
                    progress("loading weights", done, len(missing))
        if sum(weight.size for weight, _ in missing) > _PACKED_AT_ONCE // 4:
            trim_heap()
        return held

    def _upload(self, weight: Weight, data: np.ndarray) -> cl.MemoryObject | None:
        if weight.image is not None:
            return images.create(self.context, weight.image, data)
        flags = (cl.mem_flags.READ_WRITE if weight.writable else cl.mem_flags.READ_ONLY) | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=data) if data.size else None

    def reserve(self, tenant: Tenant) -> list[cl.MemoryObject | None]:
        """Returns the memory of a tenant's blocks. If it has to grow, the other tenants move too."""
        needed = _slots(tenant.blocks)
        if not self._holds(needed):
            self._grow(needed)
        self._tenants.add(tenant)
        return [self._memory[slot] for slot in needed]

    def _holds(self, needed: dict[Slot, Block]) -> bool:
        return all(
            slot in self._blocks and _cover(block, self._blocks[slot]) == self._blocks[slot]
            for slot, block in needed.items()
        )

    def _grow(self, needed: dict[Slot, Block]) -> None:
        wanted = self._blocks | {slot: _cover(block, self._blocks.get(slot, block)) for slot, block in needed.items()}
        if not self._affords(wanted.values()):
            wanted = needed
        moved = self._evict()
        # Free before allocating, so that the old and the new never add up.
        for slot in [slot for slot, block in self._blocks.items() if wanted.get(slot) != block]:
            del self._blocks[slot], self._memory[slot]
        for slot, block in wanted.items():
            if slot not in self._blocks:
                self._memory[slot] = self._create(block)
                self._blocks[slot] = block
        for tenant in moved:
            if self._holds(_slots(tenant.blocks)):
                tenant.attach()

    def _affords(self, blocks: Iterable[Block]) -> bool:
        """Plans that each keep to the limits may exceed them together. Then they take turns."""
        sizes = list(map(activation_bytes, blocks))
        within_budget = self.budget is None or sum(sizes) <= self.budget
        return within_budget and max(sizes) <= self.target.max_allocation

    def _create(self, block: Block) -> cl.MemoryObject | None:
        if isinstance(block, Arena):
            return allocate(self.context, block.size)
        return images.create(self.context, block)

    def _evict(self) -> list[Tenant]:
        tenants = list(self._tenants)
        self._tenants.clear()
        for tenant in tenants:
            tenant.detach()
        return tenants

    def release(self) -> None:
        """Frees the arenas and images. A tenant that runs again reserves them anew."""
        self._evict()
        self._blocks.clear()
        self._memory.clear()


def activation_bytes(block: Block) -> int:
    return image_bytes(block) if isinstance(block, ImageSpec) else 0 if block.holds_weights else block.size


def _slots(blocks: Iterable[Block]) -> dict[Slot, Block]:
    seen: Counter[Hashable] = Counter()
    slots: dict[Slot, Block] = {}
    for block in blocks:
        kind = block.holds_weights if isinstance(block, Arena) else block.dtype
        slots[kind, seen[kind]] = block
        seen[kind] += 1
    return slots


def _cover(a: Block, b: Block) -> Block:
    """The smallest block that can stand in for both of two that share a slot."""
    if isinstance(a, ImageSpec) and isinstance(b, ImageSpec):
        return ImageSpec(max(a.width, b.width), max(a.height, b.height), a.dtype)
    return max(a, b, key=lambda arena: getattr(arena, "size", 0))
