"""Target profiles: a device's description as a JSON file."""

import json
from dataclasses import asdict, fields
from typing import Any

from texelc.runtime.common.errors import ArtifactError
from texelc.runtime.common.files import PathLike, read_bytes, replacing
from texelc.runtime.format import schema
from texelc.runtime.format.files import migrations
from texelc.runtime.format.target import FEATURES, Target

_FORMAT = "texelc-target"
_VERSION = 1 + len(migrations.PROFILE)


def format_profile(target: Target) -> str:
    document = {"format": _FORMAT, "version": _VERSION, "target": schema.encode(target)}
    return json.dumps(document, indent=2) + "\n"


def write_profile(path: PathLike, target: Target) -> None:
    with replacing(path) as file:
        file.write(format_profile(target).encode())


def read_profile(path: PathLike) -> Target:
    """Reads what `texelc devices --json` writes."""
    try:
        document = schema.parse(read_bytes(path, limit=1 << 20), _FORMAT, _VERSION)
        target = schema.decode(Target, migrations.upgraded(document, migrations.PROFILE).get("target"), "target")
        check_target(target)
    except schema.Invalid as error:
        raise ArtifactError(f'cannot use the target profile "{path}": {error}') from None
    return target


def check_target(target: Target) -> None:
    """Raises `Invalid` for a field whose value no device could have."""
    for field in fields(target):
        value = getattr(target, field.name)
        may_be_zero = "image" in field.name or field.name == "local_memory"
        if isinstance(value, int | float) and not (0 < value < 1 << 63 or (may_be_zero and value == 0)):
            raise schema.Invalid(f"target.{field.name} must be a positive number, not {value}")
    records: list[tuple[str, Any]] = [
        (name, record)
        for name in ("unit", "chain_costs", "winograd_costs", "layer_costs")
        if (record := getattr(target, name))
    ]
    records += [(name, each) for name in ("product_costs", "attention_costs") for each in getattr(target, name)]
    for name, record in records:
        for part, value in asdict(record).items():
            if not isinstance(value, str) and (not 0 <= value < 1 << 63 or (name == "unit" and not value)):
                raise schema.Invalid(f"target.{name}.{part} must be a positive number, not {value}")
    if target.unit.register_budget < 1:
        raise schema.Invalid("target.unit.spare_registers must be less than target.unit.registers_per_item")
    for name in ("alignment", "vector_width"):
        if getattr(target, name).bit_count() != 1:
            raise schema.Invalid(f"target.{name} must be a power of two, not {getattr(target, name)}")
    if unknown := set(target.features) - set(FEATURES):
        raise schema.Invalid(f"the feature {min(unknown)!r:.60} is none of {', '.join(FEATURES)}")
    if "image_from_buffer" in target.features and not target.image_pitch_alignment:
        raise schema.Invalid('the feature "image_from_buffer" needs a target.image_pitch_alignment')
