"""List the OpenCL devices, or write the target profile of one."""

import argparse
import sys
from pathlib import Path

from texelc.runtime import reports
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.common.errors import OptionError
from texelc.runtime.execute import measuring
from texelc.runtime.format.files import profiles
from texelc.runtime.format.target import Target
from texelc.runtime.opencl import description, devices
from texelc.tools.common import options
from texelc.tools.common.terminal import print_table


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument("--json", action="store_true", help="print the device's profile, which --target takes")
    parser.add_argument("--measure", action="store_true", help="time and check the device, and print its profile")
    parser.add_argument("--report", type=Path, metavar="FILE", help="print the profile in the report of a harness")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the profile to a file")


def execute(args: argparse.Namespace) -> int:
    if not args.json and not args.measure and args.output is None and args.report is None:
        _list(args.device)
        return 0
    if args.report is None:
        target = _measure(args.device) if args.measure else description.describe(devices.select(args.device).device)
    elif args.measure or args.device is not None:
        raise OptionError("--report describes another machine's device, so --measure and --device cannot apply")
    else:
        target = reports.read(args.report).target
    if args.output is None:
        print(profiles.format_profile(target), end="")
    else:
        profiles.write_profile(args.output, target)
    return 0


def _measure(choice: str | None) -> Target:
    """Reports on standard error, so that the output is the profile alone."""
    measured = measuring.measure(devices.select(choice))
    target = measured.target
    for name, is_right in measured.checks.items():
        print(f"{name}: {'right' if is_right else 'WRONG, so the profile leaves it out'}", file=sys.stderr)
    rates = f"a launch takes {target.launch_us:g} µs; {target.bandwidth_gbs:g} GB/s; {target.gflops:g} GFLOP/s"
    textures = f"; textures take {target.texture_cost:g} times as long" if target.max_image_width else ""
    print(rates + textures, file=sys.stderr)
    return target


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
