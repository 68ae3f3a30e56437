"""Tuning records: the best known config for a problem on a device.

The file is JSON lines: a header with the format's version, then one record to a line. Files merge by concatenation;
of two records for one problem, the faster counts.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import compress
from typing import Any

from texelc.compiler.ir.module import StoredRecord
from texelc.compiler.kernels.problems import Problem
from texelc.runtime import reports
from texelc.runtime.common.errors import ArtifactError
from texelc.runtime.common.files import read_bytes, replacing
from texelc.runtime.format.files import migrations
from texelc.runtime.format.target import Target

FORMAT, VERSION = "texelc-tuning", 1 + len(migrations.RECORD)
MAX_BYTES = 16 << 20
"""Some 50,000 records."""


@dataclass(frozen=True)
class Record:
    device: str
    driver: str
    problem: Problem
    config: dict[str, Any]
    microseconds: float


def _parse(fields: Any) -> Record:
    match fields:
        case {
            "device": str(device),
            "driver": str(driver),
            "problem": {"family": str(family), "sizes": list(sizes)},
            "config": {"schedule": str()} as config,
            "microseconds": float(time) | int(time),
        } if all(type(size) is int and size > 0 for size in sizes) and 0 <= time < math.inf:
            if all(isinstance(value, int) for key, value in config.items() if key != "schedule"):
                return Record(device, driver, Problem(family, tuple(sizes)), config, time)
    raise ValueError("it is not a record")


class Records:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._best: dict[tuple[str, str], dict[Problem, Record]] = defaultdict(dict)
        for record in records:
            self.add(record)

    def add(self, record: Record, retimed: Sequence[dict[str, Any]] = ()) -> None:
        """Keeps the faster record. An old time no longer counts if its config is among those `retimed`."""
        known = self._best[record.device, record.driver]
        old = known.get(record.problem)
        if old is None or record.microseconds <= old.microseconds or old.config in retimed:
            known[record.problem] = record

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Records":
        if reports.is_report(path):
            try:
                return Records(map(_parse, reports.read(path).records))
            except ValueError as error:
                raise ArtifactError(f"cannot read a tuning record in {path}: {error}") from None
        try:
            lines = read_bytes(path, MAX_BYTES).decode("utf-8-sig").splitlines()
        except UnicodeError as error:
            raise ArtifactError(f"cannot read the tuning records {path}: {error}") from error
        records, header = Records(), None
        for number, line in compress(enumerate(lines, 1), map(str.strip, lines)):
            try:
                match json.loads(line):
                    case {"format": str(name), "version": int(version)} if name == FORMAT:
                        if version > VERSION:
                            raise ValueError(f"version {version} is newer than this texelc reads: upgrade texelc")
                        header = {"version": max(1, version)}
                    case fields if header:
                        _parse(fields)  # A migration takes only what has the form of a record.
                        records.add(_parse(migrations.upgraded(fields | header, migrations.RECORD)))
                    case _:
                        raise ValueError("it is not the header of a tuning file")
            except (ValueError, RecursionError) as error:
                raise ArtifactError(f"cannot read the tuning records {path}, line {number}: {error}") from error
        return records

    def write(self, path: str | os.PathLike[str]) -> None:
        if reports.is_report(path):
            raise ArtifactError(f"{path} is the report of a harness, which tuning would replace: name another file")
        lines = sorted(json.dumps(asdict(record)) for known in self._best.values() for record in known.values())
        with replacing(path) as file:
            file.write("\n".join([json.dumps({"format": FORMAT, "version": VERSION}), *lines, ""]).encode())

    def nearest(self, problem: Problem, target: Target) -> list[tuple[float, Record]]:
        """The records of the problem's family on this device, nearest first. Its own driver's win a tie."""
        found = [
            (distance, driver != target.driver, record)
            for (device, driver), known in self._best.items()
            for record in known.values()
            if device == target.name and (distance := problem.distance(record.problem)) < math.inf
        ]
        return [(distance, record) for distance, _, record in sorted(found, key=lambda entry: entry[:2])]

    def for_target(self, target: Target, least_us: float = 0) -> list[StoredRecord]:
        """Returns the records of one device in the form that a module holds. Those of its own driver come first."""
        own = [
            record for (device, _), known in self._best.items() if device == target.name for record in known.values()
        ]
        own = [record for record in own if record.microseconds >= least_us]
        own.sort(key=lambda record: record.driver != target.driver)
        return [StoredRecord(each.problem.family, each.problem.sizes, each.config) for each in own]
