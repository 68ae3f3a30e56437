"""List the OpenCL devices, or write the target profile of one."""

import argparse
from pathlib import Path

from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.format import profiles
from texelc.runtime.opencl import description, devices
from texelc.tools.common import options
from texelc.tools.common.terminal import print_table


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument("--json", action="store_true", help="print the device's profile, which --target takes")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the profile to a file")


def execute(args: argparse.Namespace) -> int:
    if not args.json and args.output is None:
        _list(args.device)
        return 0
    target = description.describe(devices.select(args.device).device)
    if args.output is None:
        print(profiles.format_profile(target), end="")
    else:
        profiles.write_profile(args.output, target)
    return 0


def _list(choice: str | None) -> None:
    chosen = devices.select(choice).device
    rows = [["", "device", "kind", "units", "memory", "images", "features", "driver"]]
    for index, device in enumerate(devices.available()):
        target = description.describe(device)
        rows.append(
            [
                f"{'*' if device == chosen else ''}{index}",
                target.name,
                target.kind,
                str(target.compute_units),
                format_size(device.global_mem_size),
                f"{target.max_image_width}x{target.max_image_height}" if target.max_image_width else "no",
                ",".join(target.features) or "-",
                target.driver,
            ]
        )
    print_table(rows, "><<>><<<")
