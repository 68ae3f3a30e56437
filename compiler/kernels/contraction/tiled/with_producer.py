"""Large products on `wgmma`, in work-groups that stay for many tiles and have a producer do their copies.

The consumers form one team, which shares each tile, or several that take tiles in turn. One team then stores its
results while the next multiplies.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod

from texelc.compiler.builder.control import narrow, repeat, when
from texelc.compiler.builder.index import Index, as_index, at_least_zero, unflatten
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.schedule import Schedule
from texelc.compiler.kernels.contraction.common import packable_weight
from texelc.compiler.kernels.contraction.tiled import halo
from texelc.compiler.kernels.contraction.tiled.product import ON_UNITS, Tiled
from texelc.compiler.kernels.contraction.tiled.shapes import OnWarpgroups, Place, Shapes, TiledConfig
from texelc.compiler.kernels.contraction.tiled.times import SECTOR, Demand, Estimator
from texelc.compiler.kernels.tiles.costs import MULTIPLY_ADDS, product_costs
from texelc.compiler.kernels.tiles.local import PANEL
from texelc.compiler.kernels.tiles.producer import (
    MOST_CONSUMERS,
    PRODUCER,
    RingFeed,
    Roles,
    Turns,
    has_registers,
    lone_local_memory,
    pays,
)
from texelc.compiler.kernels.tiles.units import WGMMA, units_of
from texelc.dialects import nn
from texelc.dialects.types import shape_of
from texelc.runtime.format.costs import ProductCosts
from texelc.runtime.sizes.dim import lower, upper

_MOST_BUFFERS = 8
_ARRANGEMENTS = {(64, 2, 1): 256, (64, 3, 1): 192, (128, 2, 1): 128, (64, 1, 2): 192, (128, 1, 2): 128}
_ARRANGEMENTS |= {(64, 2, 2): 64, (64, 1, 3): 128, (64, 1, 4): 64}
"""For the rows of a warpgroup, the warpgroups of a team and the teams, this gives the most columns that have paid."""
_START_NS = 1500
"""A work-group takes so long to set up its signals and to get its first tiles."""
_EPILOGUE_REGISTERS = 48
"""With fewer beside its sums, a consumer may spill, and take ten times as long."""


@dataclass(frozen=True)
class _Fed(OnWarpgroups):
    ring_bytes: int

    def items(self, config: TiledConfig) -> int:
        return super().items(config) * config.teams + PRODUCER

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {**super().choices(), "buffers": range(2, _MOST_BUFFERS + 1), "teams": range(1, MOST_CONSUMERS + 1)}

    def candidates(self) -> Iterator[TiledConfig]:
        """Each takes all the buffers that fit."""
        for ((rows, groups, teams), most), depth in itertools.product(_ARRANGEMENTS.items(), (PANEL, PANEL // 2)):
            for columns in (each for each in (64, 96, 128, 192, 256) if each <= most):
                buffers = min(_MOST_BUFFERS, self.ring_bytes // (2 * depth * (rows * groups + columns)))
                yield TiledConfig(rows, columns, groups, 1, 1, depth, buffers, True, overlap=True, teams=teams)

    def _copied(self, config: TiledConfig) -> int:
        return 0

    def complaints(self, config: TiledConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if not 2 <= config.teams * config.sub_groups <= MOST_CONSUMERS:
            yield f"a producer feeds from 2 to {MOST_CONSUMERS} warpgroups"


class _Times(Estimator):
    def local_words(self, demand: Demand) -> int:
        return demand.config.buffers * demand.buffer_size

    def resident(self, demand: Demand) -> int:
        return 1

    def nanoseconds(self, demand: Demand) -> float:
        """A step waits for its products or its copies. The stores of one team pass beside the steps of the others."""
        costs, (m, n, k), config = self.family.costs, demand.tile, demand.config
        products = m * k * (n * costs.multiply / MULTIPLY_ADDS + costs.read)
        copies = 2 * k * ((m + n) * costs.byte + m * costs.byte_of_taps * self.family.has_taps)
        steps = self.steps(demand.tile) * (_softly_max(products, copies) + costs.barrier)
        stores = costs.result * m * n * max(1, costs.warps_to_fill / (4 * config.sub_groups)) ** 0.5
        stores = stores * (1 + self.has_residual) + costs.latency
        tiles = ceil_div(prod(self.grid(demand.tile)), self.compute_units)
        in_own_team = (ceil_div(tiles, config.teams) - 1) * (steps + stores)
        before_last = _softly_max((tiles - 1) * steps, in_own_team) if config.teams > 1 else in_own_team
        return _START_NS + before_last + steps + stores


def _softly_max(one: float, other: float) -> float:
    return (one**4 + other**4) ** 0.25


class ProductWithProducer(Tiled):
    name = "producer-wgmma"
    unit = WGMMA
    _Estimator = _Times

    @cached_property
    def _shapes(self) -> Shapes:
        return _Fed(self._feeding.operands, WGMMA, self.local_limit)

    @cached_property
    def costs(self) -> ProductCosts:
        return product_costs(self.target, WGMMA, "producer-")

    def applies(self) -> bool:
        """A producer would wait for each operand that it computes or gathers, and a norm needs barriers."""
        if not super().applies() or self.dispatch.norm is not None or lower(self.product.k) < 1:
            return False
        has_items = self.target.max_work_group >= 3 * PRODUCER
        are_stored = all(self.dispatch.moved_from(each) is not None for each in self.factors)
        return has_items and are_stored and self.lhs_is_contiguous

    def excuse(self) -> str | None:
        return None

    def is_suited(self) -> bool:
        """The costs hold for several steps that each lie within one tap, and for rows of halves in whole sectors."""
        product, is_in_vectors = self.product, not self.in_words and self._feeding.operands.copies == (1, 1)
        is_aligned = (product.taps == 1 or product.channels % PANEL == 0) and 2 * product.n % SECTOR == 0
        is_large = product.m >= 2 * WGMMA.rows and product.n >= PANEL and product.k > PANEL
        if not (is_in_vectors and is_large and is_aligned and self._weight_has_boxes):
            return False
        kinds: list[type[Schedule]] = [ON_UNITS[unit.name] for unit in units_of(self.target)]
        kinds += [each for each in halo.ON_UNITS if self.dispatch.traits.kind in each.kinds]
        rivals = (kind(self.dispatch, self.target) for kind in kinds)
        return pays(self, (each for each in rivals if each.applies()))

    @property
    def local_limit(self) -> int:
        return lone_local_memory(self.target.unit)

    def jobs(self, config: TiledConfig) -> int:
        return prod(self._grid(config))

    @cached_property
    def _weight_has_boxes(self) -> bool:
        is_packed = packable_weight(self.dispatch) is not None
        return self.layout_for_units.woven_axis >= 0 if is_packed else self._feeding.operands.rhs_by_terms

    @cached_property
    def _has_only_boxes(self) -> bool:
        """Tells whether the producer is sure to need few registers. It may find boxes in other operands too."""
        lhs, is_conv = self.factors[0], isinstance(self.anchor, nn.ConvOp)
        keeps_pixels = not is_conv or (self.product.taps == 1 and shape_of(lhs)[2:] == self.shape[2:])
        is_plain = keeps_pixels and self.dispatch.argument_of(lhs) is not None and not self.dispatch.stripe
        return is_plain and self._weight_has_boxes and self._feeding.operands.copies == (1, 1)

    def _has_registers(self, config: TiledConfig) -> bool:
        needs = self.registers(config) + _EPILOGUE_REGISTERS, config.columns
        return has_registers(self.target.unit, config.teams * config.sub_groups, *needs, not self._has_only_boxes)

    def build(self, kernel: Kernel, config: TiledConfig) -> None:
        count, steps, teams = self.jobs(config), self._estimator.steps(config.tile), config.teams
        groups, shared = min(upper(count), self.target.compute_units), self.local(kernel, config, True)
        roles, tiles = Roles(kernel, groups, teams * config.sub_groups, shared), self._tiles(config, shared)
        ring = roles.ring(0, config.buffers, self._demand(config).buffer_size, config.sub_groups)
        turns, own = Turns(roles, teams, config.sub_groups), (count + groups - 1 - roles.group) // groups

        def place_of(number: Index, item: Index) -> Place:
            return self._place(config, narrow(roles.group + number * groups, 0, count - 1), item, shared)

        def copy_tile(item: Index, number: Index) -> None:
            streams = self._streams(kernel, config, place_of(number, item), tiles)
            repeat(steps, lambda step: ring.fill(streams, step, item), unroll=1)
            ring.skip(steps)

        def consume(item: Index) -> None:
            team, member = unflatten(item, [teams, (item.high + 1) // teams])

            def after_start(step: Index) -> None:
                with when(at_least_zero(step + 1 - steps)):
                    turns.pass_on(team)

            def compute(turn: Index) -> None:
                turns.take(team)
                feed = RingFeed(ring, as_index(steps), after_start)
                self._compute_tile(kernel, config, place_of(turn * teams + team, member), feed, tiles)
                ring.skip(teams * steps)

            ring.skip(team * steps)
            repeat((own + teams - 1 - team) // teams, compute, unroll=1)

        roles.run(lambda item: repeat(own, partial(copy_tile, item), unroll=1), consume)
