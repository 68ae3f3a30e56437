"""Long attention on `wgmma`, in work-groups that stay for many tiles of queries and have a producer do their copies.

Its teams meet at no barrier, so one takes its softmax while the unit multiplies for another.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import hypot

from texelc.compiler.builder.control import holds, narrow, repeat, when
from texelc.compiler.builder.index import Index, variable, within
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.values import as_val, select
from texelc.compiler.kernels.attention.softmax import RunningSoftmax
from texelc.compiler.kernels.attention.tile_shapes import AttentionConfig, OnUnit
from texelc.compiler.kernels.attention.tiled import ON_UNITS, Job, TiledAttention
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Pace
from texelc.compiler.kernels.tiles.costs import attention_costs
from texelc.compiler.kernels.tiles.local import LocalTile
from texelc.compiler.kernels.tiles.multiplier import Multiplier
from texelc.compiler.kernels.tiles.producer import PRODUCER, RingFeed, Roles, has_registers, lone_local_memory, pays
from texelc.compiler.kernels.tiles.units import TERMS, WGMMA, units_of
from texelc.runtime.format.costs import AttentionCosts
from texelc.runtime.sizes.dim import upper

_DEEP = 256
"""With so many elements in a key and a value together, the products take longer than the softmax."""
DATA_SHARE = 0.83
"""With more of its registers taken by data, a consumer spills, and takes several times as long."""


@dataclass(frozen=True)
class _Fed(OnUnit):
    is_masked: bool = False

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {**super().choices(), "teams": [2, 3], "split": [1]}

    def candidates(self) -> Iterator[AttentionConfig]:
        """Each takes all the buffers that fit. `overlap` pays only for deep heads.

        Under a mask, jobs differ in length, and only the smallest can be dealt out evenly.
        """
        choices, overlaps = self.choices(), [False, True] if sum(self.depths()) >= _DEEP else [False]
        spans = list(product(choices["teams"], choices["queries"]))[: 1 if self.is_masked else None]
        for (teams, queries), keys, overlap in product(spans, choices["keys"], overlaps):
            configs = (AttentionConfig(WGMMA.lanes, teams, queries, keys, 1, count, overlap) for count in (4, 3, 2))
            config = next(filter(lambda each: self._fits(each, 1), configs), None)
            if config and config.buffers > 1 + overlap and keys < self.keys + TERMS:
                yield config

    def complaints(self, config: AttentionConfig) -> Iterator[str]:
        """A consumer's registers have a limit of their own, which the schedule checks."""
        yield from ()

    def streamed_elements(self, config: AttentionConfig) -> int:
        return config.buffers * self.buffer_size(config)

    def _words(self, config: AttentionConfig, query_buffers: int) -> int:
        return self.streamed_elements(config) + query_buffers * self.query_layout(config).size

    def _fits(self, config: AttentionConfig, query_buffers: int) -> bool:
        return 4 * self._words(config, query_buffers) <= lone_local_memory(self.target.unit)

    def query_buffers(self, config: AttentionConfig) -> int:
        """The producer brings the next queries early, if there is room."""
        return 2 if self._fits(config, 2) else 1

    def local_elements(self, config: AttentionConfig) -> int:
        return self._words(config, self.query_buffers(config))

    @cached_property
    def costs(self) -> AttentionCosts:
        return attention_costs(self.target, self.unit, "producer-")

    def pace(self, config: AttentionConfig) -> Pace:
        """A step takes as long as its busiest unit, or as one team would alone."""
        costs, terms = self.costs, sum(self.depths())
        softmax = config.queries * (config.keys * costs.score + costs.row)
        products = config.queries * config.keys * terms * costs.multiply
        alone = (hypot(softmax, products) if config.overlap else softmax + products) + costs.latency
        busy = config.teams * softmax, config.teams * products, costs.copy * config.keys * terms, alone
        step = sum(each**3 for each in busy) ** (1 / 3)
        job = (self.steps(config) + config.overlap / 2) * step + costs.result * config.span * terms
        return Pace(job, 0)


class AttentionWithProducer(TiledAttention):
    name = "attention-producer-wgmma"
    unit = WGMMA

    @cached_property
    def _shapes(self) -> _Fed:
        """A consumer has no spare registers for the bias of a masked block, so those count too."""
        given = self.anchor.bias is not None, self.anchor.spans is not None
        return _Fed(self.target, *self.sizes[2:], WGMMA, *given)  # type: ignore[arg-type, call-arg]

    def applies(self) -> bool:
        """A producer would wait for each key or value that it computes."""
        are_stored = all(self.dispatch.moved_from(each) is not None for each in (self.anchor.key, self.anchor.value))
        return are_stored and super().applies()

    def excuse(self) -> str | None:
        return None

    def is_suited(self) -> bool:
        rivals = (ON_UNITS[unit.name](self.dispatch, self.target) for unit in units_of(self.target))
        return pays(self, (each for each in rivals if each.applies()))

    def _has_registers(self, config: AttentionConfig) -> bool:
        needs = round(self.registers(config) / DATA_SHARE), max(config.keys, self._shapes.depths()[1])
        return has_registers(self.target.unit, config.teams, *needs, copies_vectors=False)

    @property
    def local_limit(self) -> int:
        return lone_local_memory(self.target.unit)

    def work_group(self, config: AttentionConfig) -> int:
        return config.items + PRODUCER

    def _resident(self, config: AttentionConfig) -> int:
        return 1

    def _for_each_job(
        self, roles: Roles, config: AttentionConfig, work: Callable[[Index, Job], None], item: Index
    ) -> None:
        """Under a mask the jobs are sorted by their length, so every other round goes backwards."""
        groups = roles.kernel.groups

        def take(turn: Index) -> None:
            own = roles.group
            if self.anchor.spans is not None:
                own = variable(select(holds([turn % 2 - 1]), as_val(groups - 1 - own), as_val(own)), 0, groups - 1)
            with when(within([number := turn * groups + own], [self.jobs(config)])):
                work(item, self._job(roles.kernel, config, narrow(number, 0, self.jobs(config) - 1)))

        repeat(ceil_div(self.jobs(config), groups), take, unroll=1)

    def _store(self, kernel: Kernel, job: Job, softmax: RunningSoftmax, unit: Multiplier, values: LocalTile) -> None:
        results = self._normalised(softmax)
        if self._shapes.depths()[1] % WGMMA.span:
            return self._store_runs(kernel, job, results)
        for (row, columns), value in zip(
            unit.spots(results.distribution), unit.in_vectors(results, values), strict=True
        ):
            self.store(kernel, job.head, job.top + row, columns, value)

    def build(self, kernel: Kernel, config: AttentionConfig) -> None:
        shapes, shared = self._shapes, self.local(kernel, config, True)
        roles = Roles(kernel, min(upper(self.jobs(config)), self.target.compute_units), config.teams, shared)
        queries = LocalTile(shared, Index(), shapes.query_layout(config), False)
        ring = roles.ring(0, config.buffers, shapes.buffer_size(config), config.teams)
        sizes = shapes.streamed_elements(config), shapes.query_buffers(config), queries.layout.size
        query_ring = roles.ring(*sizes, config.teams)

        def move_on(job: Job) -> None:
            ring.skip(job.steps)
            query_ring.skip(1)

        def copy(item: Index, job: Job) -> None:
            place = job.head, job.top // config.span, queries, shapes.depths()[0]
            query_ring.fill([self._stream(kernel, self.anchor.query, *place)], Index(), item)
            streams = self._streams(kernel, config, job, shared)
            repeat(job.steps, lambda step: ring.fill(streams, step, item), unroll=1)
            move_on(job)

        def compute(item: Index, job: Job) -> None:
            products, feed = self._products(kernel, config, item, shared), RingFeed(ring, job.steps)
            operands = queries.in_buffer(query_ring.acquire(Index())), *self._tiles(config, shared)
            softmax = self._attend(kernel, config, job, Index(), feed, products, operands)
            query_ring.release(Index())
            self._store(kernel, job, softmax, products[1].multiplier, operands[2])
            move_on(job)

        roles.run(*(partial(self._for_each_job, roles, config, work) for work in (copy, compute)))
