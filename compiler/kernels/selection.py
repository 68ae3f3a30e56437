"""All schedules, and the choice among them that a dispatch carries as `texelc.config`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.kernels.attention import tiled as attentions
from texelc.compiler.kernels.attention.decode import AttentionByQuery
from texelc.compiler.kernels.attention.lanes import AttentionInLanes
from texelc.compiler.kernels.attention.with_producer import AttentionWithProducer
from texelc.compiler.kernels.base.schedule import Schedule
from texelc.compiler.kernels.contraction.direct import Direct
from texelc.compiler.kernels.contraction.experts import FloatExperts, PackedExperts, RoundedExperts
from texelc.compiler.kernels.contraction.matvec import FloatMatvec, PackedProduct
from texelc.compiler.kernels.contraction.rounded import RoundedProduct
from texelc.compiler.kernels.contraction.tiled import halo
from texelc.compiler.kernels.contraction.tiled import product as products
from texelc.compiler.kernels.contraction.tiled.with_producer import ProductWithProducer
from texelc.compiler.kernels.contraction.winograd import Winograd
from texelc.compiler.kernels.layers.schedule import Layers
from texelc.compiler.kernels.layers.window import Window
from texelc.compiler.kernels.lines import WriteLines
from texelc.compiler.kernels.map import Map, WriteRows
from texelc.compiler.kernels.recurrent import Recurrent
from texelc.compiler.kernels.rows import Normalise, Reduce
from texelc.compiler.kernels.scatter import Scatter
from texelc.compiler.kernels.sort import MergeRuns, SortRuns
from texelc.compiler.kernels.summaries import MergeSummaries, Summarise
from texelc.compiler.kernels.suppress import Suppress
from texelc.dialects.attributes import get, put
from texelc.dialects.typical import assuming
from texelc.runtime.format.target import Target

CONFIG = "texelc.config"

SCHEDULES: tuple[type[Schedule], ...] = (
    RoundedProduct,
    PackedProduct,
    FloatMatvec,
    Winograd,
    RoundedExperts,
    PackedExperts,
    FloatExperts,
    ProductWithProducer,
    *halo.ON_UNITS,
    *products.ON_UNITS.values(),
    products.Tiled,
    Direct,
    Window,
    Layers,
    Normalise,
    Reduce,
    Summarise,
    MergeSummaries,
    SortRuns,
    MergeRuns,
    AttentionByQuery,
    AttentionWithProducer,
    *attentions.ON_UNITS.values(),
    AttentionInLanes,
    attentions.TiledAttention,
    Recurrent,
    Scatter,
    Suppress,
    WriteRows,
    WriteLines,
    Map,
)

Choice = tuple[Schedule, Any]
"""A schedule and a config of it."""


def schedules_for(dispatch: Dispatch, target: Target) -> list[Schedule]:
    """Those that apply, the usually best first."""
    candidates = (cls(dispatch, target) for cls in SCHEDULES if dispatch.traits.kind in cls.kinds)
    able = [schedule for schedule in candidates if schedule.applies()]
    return [schedule for schedule in able if schedule.is_inexact] or able


def default_config(schedule: Schedule) -> Any:
    """Returns the heuristic's config for the typical sizes, or else one that is valid at all sizes."""
    with schedule.at_typical_sizes() as usual:
        config = usual.default()
    if usual is schedule or schedule.is_valid(config):
        return config
    with schedule.at_typical_sizes() as usual:
        others = list(usual.ranked())
    if (config := next(filter(schedule.is_valid, others), None)) is not None:
        return config
    with assuming({each.name: each.high for each in schedule.dispatch.symbols}), schedule.at_typical_sizes() as largest:
        return largest.default()


def _is_suited(schedule: Schedule) -> bool:
    with schedule.at_typical_sizes() as usual:
        return usual.is_suited()


def default_choice(dispatch: Dispatch, target: Target, may_grow_weights: bool = True) -> Choice:
    schedules = [each for each in schedules_for(dispatch, target) if may_grow_weights or not each.grows_weights]
    schedule = next(filter(_is_suited, schedules), schedules[-1])
    return schedule, default_config(schedule)


def missed_for(chosen: Schedule) -> Iterator[str]:
    """Says why each faster schedule that a user would expect cannot take the dispatch of a chosen one."""
    for cls in SCHEDULES[: SCHEDULES.index(type(chosen))]:
        if chosen.dispatch.traits.kind in cls.kinds and (excuse := cls(chosen.dispatch, chosen.target).excuse()):
            yield f'it takes the schedule "{chosen.name}", and not the faster "{cls.name}": {excuse}'


def as_fields(schedule: Schedule, config: Any) -> dict[str, Any]:
    return {"schedule": schedule.name, **asdict(config)}


def from_fields(dispatch: Dispatch, target: Target, fields: dict[str, Any]) -> Choice | str:
    """The choice that `fields` describe, or why it is none for this dispatch."""
    settings = dict(fields)
    name = settings.pop("schedule", None)
    schedule = next((schedule for schedule in schedules_for(dispatch, target) if schedule.name == name), None)
    if schedule is None:
        return f"the schedule {name!r} does not apply"
    try:
        config = schedule.Config(**settings)
    except TypeError as error:
        return str(error)
    return next(schedule.complaints(config), None) or (schedule, config)


def set_choice(dispatch: Dispatch, schedule: Schedule, config: Any) -> None:
    put(dispatch.function, CONFIG, as_fields(schedule, config))


def configured(dispatch: Dispatch, target: Target) -> Choice:
    choice = from_fields(dispatch, target, get(dispatch.function, CONFIG, {}))
    if isinstance(choice, str):
        raise PassError(dispatch.function, f"invalid config: {choice}")
    return choice
