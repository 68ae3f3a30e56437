"""Finds a config that can stand in for a dispatch's own, on a device that turns out not to run that."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from texelc.compiler.kernels.base.schedule import Schedule
from texelc.compiler.kernels.selection import Choice, default_choice, default_config, schedules_for
from texelc.runtime.format.target import SELF_TESTED, Target

SMALL_GROUP = 64
"""A mobile driver allows a kernel fewer work-items the more registers it takes, but at least so many."""


def _candidates(schedule: Schedule, usual: Any) -> Iterator[Any]:
    """Yields the default, and then the same with more and more of what the `usual` config has."""
    yield (config := default_config(schedule))
    for name in (field.name for field in fields(config) if hasattr(usual, field.name)):
        if schedule.is_valid(nearer := replace(config, **{name: getattr(usual, name)})):
            yield (config := nearer)


def _proven(target: Target) -> Target:
    """Returns the target without the features that a device must prove, as a launch's last choice needs it."""
    return replace(target, features=tuple(name for name in target.features if name not in SELF_TESTED))


def in_small_groups(schedule: Schedule, config: Any) -> Choice | None:
    """Returns a choice for work-groups of at most `SMALL_GROUP` items that reads the weights as they are packed."""
    packing = schedule.packing(config)
    others = schedules_for(schedule.dispatch, replace(_proven(schedule.target), max_work_group=SMALL_GROUP))
    for other in sorted(others, key=lambda each: each.name != schedule.name):
        for candidate in _candidates(other, config):
            if other.is_valid(candidate) and other.packing(candidate) == packing:
                return other, candidate
    return None


def portable(schedule: Schedule, config: Any) -> Choice:
    """Returns a choice without the features that a device must prove. It reads the weights however they are packed."""
    same = type(schedule)(schedule.dispatch, target := _proven(schedule.target))
    if same.applies() and same.is_valid(config):
        return same, config
    return default_choice(schedule.dispatch, target, may_grow_weights=False)
