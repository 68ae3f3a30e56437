"""Which config of one task to try next: first the promising ones, then small changes to the fastest so far."""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, zip_longest

from texelc.compiler.kernels.selection import Choice, as_fields, default_choice, from_fields, schedules_for
from texelc.compiler.tuning.tasks import Fields, Task
from texelc.dialects.typical import assuming

PROMISING = 12
PARENTS = 4
ATTEMPTS = 300
"""To find a change that is valid and new, before the search counts as exhausted."""


def _key(fields: Fields) -> tuple:
    return tuple(sorted(fields.items()))


class Search:
    """Call it inside `mlir_context`."""

    def __init__(self, task: Task, known: Iterable[Fields]) -> None:
        """`known` are the recorded configs of this problem and its neighbours, nearest first."""
        self.task = task
        self._module, self._dispatch = task.parse()
        self._schedules = {schedule.name: schedule for schedule in schedules_for(self._dispatch, task.target)}
        self._random = random.Random(0)
        with assuming(task.sizes):
            self.default = as_fields(*default_choice(self._dispatch, task.target))
        self._tried = {_key(self.default)}
        self.times: list[tuple[float, Fields]] = []
        self.best: tuple[float, Fields] = math.inf, self.default
        """The fastest whose result has been checked."""
        self.is_exhausted = False
        self._suggested: list[Fields] = list(known)[:PARENTS]
        self._promising = self._promising_fields()

    @property
    def trials(self) -> int:
        return len(self._tried)

    @property
    def urgency(self) -> float:
        """The time that the model spends here, for each trial so far."""
        return 0 if self.is_exhausted or not self.times else self.task.launches * self.best[0] / self.trials**1.5

    def suggest(self, fields: Fields) -> None:
        """A config that won on a similar problem. Only the newest few are kept."""
        self._suggested = [fields, *self._suggested][:PARENTS]

    def _promising_fields(self) -> Iterator[Fields]:
        lists = []
        for schedule in self._schedules.values():
            with schedule.at_typical_sizes() as usual:
                configs = usual.promising()[:PROMISING]
            lists.append(
                [as_fields(schedule, each) for each in configs if usual is schedule or schedule.is_valid(each)]
            )
        yield from filter(None, chain.from_iterable(zip_longest(*lists)))

    def _mutate(self) -> Choice:
        fastest = sorted(self.times, key=lambda entry: entry[0])[:PARENTS]
        fields = dict(fastest[int(len(fastest) * self._random.random() ** 2)][1])
        schedule = self._schedules[fields.pop("schedule")]
        config = schedule.Config(**fields)
        choices = {name: list(values) for name, values in schedule.choices().items() if len(values) > 1}
        for name in self._random.sample(sorted(choices), min(len(choices), self._random.choice((1, 1, 2, 2, 3)))):
            values, at = choices[name], choices[name].index(fields[name])
            near = values[max(0, at - 1) : at] + values[at + 1 : at + 2]
            config = replace(config, **{name: self._random.choice(near if self._random.random() < 0.7 else values)})
        return schedule, config

    def _proposals(self) -> Iterator[Fields]:
        while self._suggested:
            if not isinstance(choice := from_fields(self._dispatch, self.task.target, self._suggested.pop(0)), str):
                yield as_fields(*choice)
        if self.trials < PROMISING or self.trials % 2:
            yield from chain(self._promising)
        for _ in range(ATTEMPTS):
            schedule, config = self._mutate()
            if schedule.is_valid(config):
                yield as_fields(schedule, config)

    def propose(self) -> Fields | None:
        with assuming(self.task.sizes):
            fields = next((fields for fields in self._proposals() if _key(fields) not in self._tried), None)
        if fields is None:
            self.is_exhausted = True
        else:
            self._tried.add(_key(fields))
        return fields
