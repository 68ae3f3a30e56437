"""Chooses the families: the kernels that share one program, so that their launches can be chained.

Every work-group of that program takes the registers, local memory and work-items of the hungriest member, and is
placed less evenly than in a launch of its own. The times here are estimates from the target's `chain_costs`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.kernels.base.occupancy import Needs, Pace, greatest, registers_within
from texelc.runtime.format.target import Target

MAX_STAGES = 12
"""Longer chains start later and wait less precisely, and the host is no longer what holds them back."""
FAMILY_SIZES = (4, 6, 12)
"""Limits on a family, each of which is tried: a hungry member costs all those that join after it."""

Family = list[str]


@dataclass(frozen=True)
class Member:
    groups: int
    needs: Needs
    pace: Pace
    can_share_group: bool

    def _time(self, groups: int, resident: int) -> float:
        """The microseconds for some work-groups on one unit."""
        full, rest = divmod(groups, resident)
        return (full * self.pace.of(resident) + bool(rest) * self.pace.of(rest)) / 1000

    def launched(self, target: Target) -> float:
        """Returns its microseconds in a launch of its own, which deals its work-groups out evenly."""
        return self._time(ceil_div(self.groups, target.compute_units), max(1, self.needs.resident(target.unit)))

    def together(self, target: Target, family: Needs) -> int:
        """Returns how many of its work-groups lie side by side in one of a family's. Each unit still gets some."""
        each = ceil_div(self.groups, target.compute_units)
        return min(each, family.items // self.needs.items) if self.can_share_group else 1

    def chained(self, target: Target, family: Needs) -> float:
        """Returns its microseconds in a chain, where work-groups go wherever there is room, so some units get more."""
        resident = family.resident(target.unit) * self.together(target, family)
        even, costs = ceil_div(self.groups, target.compute_units), target.chain_costs
        worst = max(even, min(resident, self.groups, 2 * even))
        waits = (ceil_div(even, resident) - 1) * costs.wait_us
        return costs.uneven * self._time(worst, resident) + (1 - costs.uneven) * self._time(even, resident) + waits


class Planner:
    """Weighs the launches that a family saves against the time that its members lose."""

    def __init__(self, names: list[str], members: dict[str, Member], target: Target) -> None:
        """`names` are the kernels of all launches, in order."""
        self._names, self._members, self._target = names, members, target
        self._launches, self._pairs = Counter(names), Counter(pairwise(names))
        self._neighbours = defaultdict(list)
        for one, other in self._pairs:
            self._neighbours[one].append(other)
            self._neighbours[other].append(one)

    def _saved(self, family: Family) -> int:
        return sum(self._pairs[one, other] for one in family for other in family)

    def _launched(self, names: Iterable[str]) -> float:
        return sum(self._launches[name] * self._members[name].launched(self._target) for name in names)

    def _lost(self, family: Family) -> float:
        needs, target = greatest(self._members[name].needs for name in family), self._target
        if not needs.resident(target.unit) or needs.local_bytes > target.largest_local_memory:
            return math.inf
        chained = sum(self._launches[name] * self._members[name].chained(target, needs) for name in family)
        return chained - self._launched(family)

    def _families(self, worth: float, members: int, order: Sequence[str]) -> list[Family]:
        """Each kernel in turn joins a neighbour's family or opens one. A launch is worth `worth` microseconds."""

        def gain(family: Family) -> float:
            return max(0, worth * self._saved(family) - self._lost(family)) if 0 < len(family) <= members else 0

        family_of: dict[str, Family] = {}
        for name in order:
            options = [[], *(family_of[other] for other in self._neighbours[name] if other in family_of)]
            family_of[name] = max(options, key=lambda family: gain([*family, name]) - gain(family))
            family_of[name].append(name)
        return [family for name, family in family_of.items() if name == family[0] and gain(family)]

    def _time(self, families: list[Family]) -> float:
        """Host and device work side by side, so the slower decides."""
        costs, saved = self._target.chain_costs, sum(map(self._saved, families))
        host = costs.busy_host * self._target.launch_us * (len(self._names) - saved * (1 - 1 / MAX_STAGES))
        device = self._launched(self._members) + costs.gap_us * len(self._names)
        device += (costs.wait_us - costs.gap_us) * saved + sum(map(self._lost, families))
        return (host**4 + device**4) ** 0.25

    def together(self, family: Family) -> dict[str, int]:
        needs = greatest(self._members[name].needs for name in family)
        return {name: self._members[name].together(self._target, needs) for name in family}

    def max_registers(self, family: Family) -> int:
        """Leaves room for the work-groups of the largest stage and of the next, as far as the estimates promised."""
        members = [self._members[name] for name in family]
        needs = greatest(member.needs for member in members)
        wanted = ceil_div(max(member.groups for member in members), self._target.compute_units) + 1
        return registers_within(self._target.unit, needs.items, min(needs.resident(self._target.unit), wanted))

    def best(self) -> list[Family]:
        worths = [share * self._target.launch_us for share in (0.25, 0.5, 1, 2)]

        def best_in(order: Sequence[str]) -> list[Family]:
            return min((self._families(*each, order) for each in product(worths, FAMILY_SIZES)), key=self._time)

        def is_rival(families: list[Family]) -> bool:
            """Each family is one more program to build."""
            saves_more = sum(map(self._saved, families)) > sum(map(self._saved, in_turn))
            return saves_more and len(families) <= max(2, len(in_turn))

        # Where the commonest kernels choose first, or the last ones, those of a block that repeats end in one family.
        by_count = sorted(self._members, key=lambda name: -self._launches[name])
        from_end = [name for name in dict.fromkeys(reversed(self._names)) if name in self._members]
        in_turn, *others = map(best_in, (list(self._members), by_count, from_end))
        return min([in_turn, *filter(is_rival, others)], key=self._time)
