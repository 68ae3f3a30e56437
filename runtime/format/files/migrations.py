"""Rewrites the documents of older format versions, one version at a time.

A migration works on parsed JSON and uses none of the present classes, so that it stays as it was released. Its result
is then checked like any other document.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from texelc.runtime.format.schema import Invalid

Document = dict[str, Any]
Migrations = Sequence[Callable[[Document], Document]]
"""The first takes version 1 to version 2, and so on."""

_TYPES_OF_VERSION_1 = {
    "ArenaImage": "arena-image",
    "HostCall": "host-call",
    "PooledImage": "image",
    "WholeArena": "arena",
    **{name: name.lower() for name in ("Input", "Output", "Slice", "Weight", "Scalar", "Table", "Launch", "Upload")},
    **{name: name.lower() for name in ("Strided", "Padded", "Texture")},
}
_COSTS_OF_VERSION_2 = {
    "lanes": (0.0951, 0.219, 0.00706, 4.46, 112.0, 0.0584, 0.00459, 0.947, 0.00075, 5.77),
    "mma": (0.083, 0.0, 0.0128, 8.74, 302.0, 0.139, 0.0, 0.3, 0.00114, 3.6),
    "wgmma": (0.0247, 0.0, 0.00662, 6.28, 594.0, 0.123, 0.0163, 0.3, 0.001, 4.58),
}


def upgraded(document: Document, migrations: Migrations) -> Document:
    """Returns a document in the newest version."""
    for version, migrate in list(enumerate(migrations, 1))[document["version"] - 1 :]:
        try:
            document = migrate(document) | {"version": version + 1}
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise Invalid(f"it is not a valid file of format version {version} ({error!r:.80})") from None
    return document


def _renamed(data: Any) -> Any:
    """Version 1 called each kind of object after its Python class."""
    if isinstance(data, list):
        return list(map(_renamed, data))
    if not isinstance(data, dict):
        return data
    renamed = {key: _renamed(value) for key, value in data.items()}
    if isinstance(name := data.get("type"), str):
        renamed["type"] = _TYPES_OF_VERSION_1.get(name, name)
    return renamed


def _with_offsets(arguments: list[Document], plan: Document) -> list[Document]:
    """Spells out what `takes_offsets` meant: whole arenas, and then the byte offset into each buffer."""

    def is_buffer(argument: Document) -> bool:
        if argument["type"] in ("input", "output"):
            layout = plan[argument["type"] + "s"][argument["index"]].get("layout")
            return not layout or layout["type"] != "texture"
        return argument["type"] == "slice" or (argument["type"] == "weight" and not argument.get("image"))

    wholes = [{"type": "arena", "index": each["arena"]} if each["type"] == "slice" else each for each in arguments]
    offsets = [each.get("offset", 0) for each in arguments if is_buffer(each)]
    return wholes + [{"type": "scalar", "value": offset, "dtype": "uint64"} for offset in offsets]


def _touches(argument: Document, to: Document) -> bool:
    if argument["type"] not in ("slice", "arena-image") or argument["arena"] != to["arena"]:
        return False
    size = argument["size"] if argument["type"] == "slice" else argument["pitch"] * argument["image"]["height"]
    return argument["offset"] < to["offset"] + to["size"] and to["offset"] < argument["offset"] + size


def _steps_of_version_2(plan: Document) -> list[Document]:
    """Version 1 left the waits for uploads and the offsets to the runtime, and listed its chains apart."""
    takes_offsets = [kernel.get("takes_offsets", False) for kernel in plan["kernels"]]
    steps: list[Document] = []
    pending: dict[int, Document] = {}
    uploads = 0
    for step in plan["steps"]:
        if step["type"] == "upload":
            pending[uploads], uploads = step["to"], uploads + 1
            steps.append(step | {"through_arena": any(takes_offsets)})
            continue
        arguments = step["arguments"]
        awaits = [number for number, to in pending.items() if any(_touches(each, to) for each in arguments)]
        pending = {number: to for number, to in pending.items() if number not in awaits}
        arguments = _with_offsets(arguments, plan) if takes_offsets[step["kernel"]] else arguments
        steps.append(step | {"arguments": arguments, "awaits": awaits})
    for chain in reversed(plan.get("chains", [])):
        span = slice(chain["first"], chain["first"] + chain["count"])
        stages = [{key: value for key, value in stage.items() if key != "type"} for stage in steps[span]]
        steps[span] = [{"type": "chain", "launch": chain["launch"], "stages": stages}]
    return steps


def _kernel_of_version_2(kernel: Document) -> Document:
    registers = kernel.get("max_registers")
    options = "-cl-std=CL1.2" + (f" -cl-nv-maxrregcount={registers:d}" if registers else "")
    return {"name": kernel["name"], "source": kernel["source"], "options": options}


def _precision_of_version_1(plan: Document, read_kernel: Callable[[str], bytes]) -> str:
    """Version 1 did not record the precision, but halves show in a plan's images or kernels."""
    has_half_images = '"dtype": "float16"' in json.dumps([plan["images"], plan["steps"]])
    has_half_kernels = any(b"half" in read_kernel(kernel["source"]) for kernel in plan["kernels"])
    return "fp16" if has_half_images or has_half_kernels else "fp32"


def _artifact_from_version_1(read_kernel: Callable[[str], bytes], manifest: Document) -> Document:
    manifest = _renamed(manifest)
    for plan in manifest["plans"]:
        plan["steps"] = _steps_of_version_2(plan)
        plan["kernels"] = list(map(_kernel_of_version_2, plan["kernels"]))
        plan["precision"] = _precision_of_version_1(plan, read_kernel)
        plan.pop("chains", None)
    return manifest


def _add_builds_in_opencl_1_2(plan: Document) -> None:
    """A kernel asked for OpenCL C 3.0 only for its dot product, and its source also had the portable form."""
    kernels, others = plan["kernels"], {}
    for number, kernel in enumerate(list(kernels)):
        if "CL3.0" in kernel["options"]:
            others[number] = len(kernels)
            kernels.append(kernel | {"options": kernel["options"].replace("CL3.0", "CL1.2")})
    for step in plan["steps"]:
        if step.get("kernel") in others:
            grid = {name: step[name] for name in ("global_size", "local_size")}
            step["alternatives"] = [{"kernel": others[step["kernel"]], **grid}]
    for inner in (*plan.get("tiers", ()), *plan.get("parts", ())):
        _add_builds_in_opencl_1_2(inner)


def _calls_of_tiers(plan: Document, inputs: list[int], outputs: list[int]) -> Document:
    """Returns a step that calls one of a plan's tiers. Those had no ports, and each took over at its `surplus`."""
    shared = {name: plan.get(name, []) for name in ("inputs", "outputs", "symbols")}

    def call(tier: Document) -> Document:
        inner = {key: value for key, value in tier.items() if key not in ("tiers", "surplus", "parts", "flow")}
        return {"type": "call", "plan": inner | shared, "inputs": inputs, "outputs": outputs}

    step = call(plan)
    for tier in plan.get("tiers", ()):
        sides = {"then": [call(tier)], "otherwise": [step], "chooses_tier": True}
        step = {"type": "branch", "condition": f"{tier['surplus']}+1", **sides}
    return step


def _steps_of_flow(flow: list[Document], parts: list[Document]) -> list[Document]:
    def step(action: Document) -> Document:
        if action["type"] == "run":
            return _calls_of_tiers(parts[action["part"]], action["inputs"], action["outputs"])
        inner = (name for name in ("then", "otherwise", "body") if name in action)
        return action | {name: _steps_of_flow(action[name], parts) for name in inner}

    return list(map(step, flow))


def _nested_plan(plan: Document) -> Document:
    """Version 2 listed a plan's tiers and parts beside its steps, and the host's steps in a flow."""
    own = {key: value for key, value in plan.items() if key not in ("tiers", "surplus", "parts", "flow")}
    if plan.get("flow"):
        return own | {"steps": _steps_of_flow(plan["flow"], plan["parts"])}
    if not plan.get("tiers"):
        return own
    slots, count = list(range(len(plan["inputs"]) + len(plan["outputs"]))), len(plan["inputs"])
    kept = {name: plan[name] for name in ("inputs", "outputs", "target", "precision")}
    return kept | {"kernels": [], "steps": [_calls_of_tiers(plan, slots[:count], slots[count:])]}


def _artifact_from_version_2(manifest: Document) -> Document:
    """An output of a state that had an empty axis left the state as it was."""
    carried = {each["output"] for each in manifest["signature"].get("state", ())}
    for plan in manifest["plans"]:
        _add_builds_in_opencl_1_2(plan)
        for port in plan["outputs"]:
            port["unchanged"] = port["name"] in carried and 0 in port["shape"]
    return manifest | {"plans": list(map(_nested_plan, manifest["plans"]))}


def _profile_from_version_1(profile: Document) -> Document:
    """The feature "ptx_mma" also stood for asynchronous copies and warp shuffles."""
    target = profile.get("target")
    if isinstance(target, dict) and isinstance(features := target.get("features"), list) and "ptx_mma" in features:
        target["features"] = [*features, "ptx_async_copy", "ptx_shuffle"]
    return profile


def of_artifact(read_kernel: Callable[[str], bytes]) -> Migrations:
    """`read_kernel` gives the source in a member of the archive."""
    return partial(_artifact_from_version_1, read_kernel), _artifact_from_version_2


def _profile_from_version_2(profile: Document) -> Document:
    """Each of three schedules had its costs in a field. Any device's profile listed an H200's, which are dropped."""
    units = {"tiled_costs": "lanes", "matrix_costs": "mma", "warpgroup_costs": "wgmma"}
    if isinstance(target := profile.get("target"), dict):
        given = {unit: target.pop(name) for name, unit in units.items() if name in target}
        own = {unit: costs for unit, costs in given.items() if tuple(costs.values()) != _COSTS_OF_VERSION_2[unit]}
        target["product_costs"] = [{"unit": unit, **costs} for unit, costs in own.items()]
    return profile


PROFILE: Migrations = (_profile_from_version_1, _profile_from_version_2)


def _product_of_version_2(config: Document) -> Document:
    """Tiles were counted in vectors or fragments, and each of three schedules had its own defaults."""
    schedule = config.pop("schedule")
    name, rows, columns, depth, buffers = {
        "tiled": ("tiled", 1, 4, 4, 2),
        "matrix": ("tiled-mma", 16, 32, 16, 2),
        "warpgroup": ("tiled-wgmma", 64, 32, 64, 3),
    }[schedule]
    old = {"rows": 1, "columns": 1, "group_rows": 1, "group_columns": 1, "split": 1, "depth": depth, "buffers": buffers}
    old |= {"asynchronous": schedule != "tiled", "transpose": False, "overlap": False, "stays": False} | config
    del old["stays"]  # A work-group that stays now has a producer, with which other tiles win.
    return {"schedule": name, **old, "rows": old["rows"] * rows, "columns": old["columns"] * columns}


def _attention_of_version_2(config: Document) -> Document:
    if config["schedule"] == "attention-tiled":
        old = {"rows": 2, "keys": 2, "team": 8, "teams": 4, "buffers": 1, "split": 1} | config
        name, teams = "attention-tiled", (old["team"], old["teams"], old["rows"], old["keys"] * old["team"])
    else:
        old = {"warps": 1, "keys": 16, "rows": 1, "split": 1, "buffers": 2, "warpgroups": False} | config
        name, warps = ("attention-tiled-wgmma", 4) if old["warpgroups"] else ("attention-tiled-mma", 1)
        teams = 32 * warps, old["warps"] // warps, 16 * warps * old["rows"], old["keys"]
    sizes = dict(zip(("team", "teams", "queries", "keys"), teams, strict=True))
    return {"schedule": name, **sizes, "split": old["split"], "buffers": old["buffers"]}


def _record_from_version_1(record: Document) -> Document:
    """Three products and two attentions have become one of each.

    "attention-items" is gone. Its records still open, and their problems take the default config.
    """
    schedule = record["config"]["schedule"]
    if schedule in ("tiled", "matrix", "warpgroup"):
        record["config"] = _product_of_version_2(record["config"])
    elif schedule in ("attention-tiled", "attention-matrix"):
        record["config"] = _attention_of_version_2(record["config"])
    record["problem"]["family"] = record["problem"]["family"].replace("attention-items", "attention-tiled")
    return record


RECORD: Migrations = (_record_from_version_1,)
