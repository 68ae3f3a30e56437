"""Reads the report that the exported harness writes on a board, as a target profile and as tuning records.

The harness only writes down what the driver answers and how long the probes take. The profile is made of that here, by
the code that describes a device of this machine.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from texelc.runtime.common.errors import ArtifactError
from texelc.runtime.common.files import PathLike, as_path, read_bytes
from texelc.runtime.execute import probes
from texelc.runtime.format import schema
from texelc.runtime.format.files.profiles import check_target
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import description, x86
from texelc.runtime.opencl.queries import ReportedDevice

FORMAT, VERSION = "texelc-report", 1


@dataclass(frozen=True)
class Report:
    target: Target
    records: list[Any]
    """Each is as a line of a file of tuning records is, once that is parsed."""


def is_report(path: PathLike) -> bool:
    """Only a regular file is looked at, since a pipe would lose what is read from it."""
    if not os.path.isfile(as_path(path)):
        return False
    with suppress(OSError), open(as_path(path), "rb") as file:
        return f'"{FORMAT}"'.encode() in file.read(256)
    return False


def read(path: PathLike) -> Report:
    try:
        document = schema.parse(read_bytes(path, limit=64 << 20), FORMAT, VERSION)
        if "device" not in document:
            raise schema.Invalid('the harness could not open a device: see "problems" in it')
        try:
            target = description.describe(
                ReportedDevice(
                    document["device"], document["platform"], [name for name in x86.WIDTHS if document[name]]
                )
            )
            if document["probes_kind"] == target.kind:  # Probes for another kind of device say little.
                target = probes.with_rates(target, document.get("probes", {}))
            place = {"device": target.name, "driver": target.driver}
            records = [each | place for each in document.get("records", [])]
        except (LookupError, AttributeError, TypeError, ValueError, ArithmeticError) as error:
            raise schema.Invalid(f"it is damaged ({error!r:.80})") from None
        check_target(target := schema.decode(Target, schema.encode(target), "target"))
    except schema.Invalid as error:
        raise ArtifactError(f'cannot use the report "{path}": {error}') from None
    return Report(target, records)
