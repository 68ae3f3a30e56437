"""The page that `texelc report` writes. It has no script, and loads nothing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from texelc.compiler.explain import Explanation, Layer
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.execute.session import Timing
from texelc.runtime.format import general, steps
from texelc.runtime.format.general import Sizes
from texelc.runtime.format.plan import Launch
from texelc.runtime.statistics import statistics
from texelc.tools.diagnosis.markup import Content, Markup, lines, table, tag
from texelc.tools.diagnosis.memory_chart import KINDS, describe, memory_charts

_OUTSIDE = "outside the ACL regions: "
"""How the remark starts that says why a layer is in no region."""

_HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --faint: #8882; --line: #8886; }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin-top: 2em; border-bottom: 1px solid var(--line); }
nav a { margin-right: 1.5em; }
dl { display: flex; flex-wrap: wrap; gap: .6em; }
dl div { background: var(--faint); border-radius: 6px; padding: .5em 1em; }
dt { opacity: .7; } dd { margin: 0; font-size: 1.35em; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: .2em 1em .2em 0; border-bottom: 1px solid var(--faint); }
code { font: 12px ui-monospace, monospace; background: var(--faint); border-radius: 3px; padding: 0 .3em;
  overflow-wrap: anywhere; }
pre { font: 12px/1.35 ui-monospace, monospace; background: var(--faint); padding: 1em; max-height: 32em;
  overflow: auto; }
summary { cursor: pointer; padding: .2em 0; } summary:hover, :target { background: var(--faint); }
.layer { border-bottom: 1px solid var(--faint); } .layer > div { margin: .5em 0 1em 3.5em; }
.row { display: grid; grid-template-columns: 2.5em 6em 5em 7em 5em 4.5em 1fr; gap: 0 1em; }
.row > :nth-child(1), .row > :nth-child(3), .row > :nth-child(5), .row > :nth-child(6) { text-align: right; }
.untimed { grid-template-columns: 2.5em 6em 1fr; } .untimed > :nth-child(3) { text-align: left; }
meter { width: 100%; }
svg { width: 100%; } svg text { font-size: 12px; fill: currentColor; } svg line { stroke: var(--line); }
rect { stroke: #0007; stroke-width: .5; fill: var(--colour); } rect:hover { stroke: currentColor; stroke-width: 1.5; }
.key { border-left: 1.2em solid var(--colour); padding: 0 1.5em 0 .4em; }
.buffer { --colour: #6da3d8; } .ring { --colour: #eda13c; } .texture { --colour: #58b88a; }
.weight { --colour: #b58ad1; } .cascade { --colour: #eda13c26; stroke: #eda13c; }
</style>"""


def _names(nodes: Sequence[str]) -> Content:
    return [(tag("code", name), " ") for name in nodes]


def _link(number: int) -> Markup:
    return tag("a", number, href=f"#layer-{number}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


class _Page:
    def __init__(self, explanation: Explanation, sizes: Sizes, runs: Sequence[Sequence[Timing]]) -> None:
        self._whole = general.exact_at(explanation.program.plan, sizes)
        explanation, numbers = explanation.in_one_list(sizes)
        self._explanation, self._plan = explanation, explanation.program.plan
        self._launches = {number: step for number, step in enumerate(self._plan.steps) if isinstance(step, Launch)}
        totals = [dict.fromkeys(self._launches, 0.0) for _ in runs]  # A launch in a loop counts with all its turns.
        for total, timing in ((total, each) for total, run in zip(totals, runs, strict=True) for each in run):
            if id(timing._launch) in numbers:
                total[numbers[id(timing._launch)]] += timing.seconds
        seconds = {step: median(total[step] for total in totals) for step in self._launches} if runs else {}
        self._seconds = [sum(seconds.get(step, 0.0) for step in layer.steps) for layer in explanation.layers]
        self._slowest = max(self._seconds, default=0.0)
        self._remarks: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
        for remark in explanation.remarks:
            self._remarks[remark.nodes][remark.message] = None
        self._shown_at: dict[int, int] = {}
        """For each kernel, the layer that shows its source."""

    def summary(self) -> Content:
        stats, has_chains = statistics(self._whole), any(map(steps.chains, steps.leaves_of(self._whole)))
        figures: dict[str, str | int] = {name: stats[name] for name in ("launches", "regions")}
        figures |= {"launches unchained, as below": len(self._launches)} if has_chains else {}
        figures["distinct kernels"] = stats["kernels"]
        figures |= {f"{name}s": format_size(stats[f"{name}_bytes"]) for name in ("activation", "weight", "texture")}
        figures |= {"Python calls": stats["python_calls"]} if stats["python_calls"] else {}
        figures |= {"in kernels": f"{sum(self._seconds) * 1e3:.3f} ms"} if self._slowest else {}
        return tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()))

    def memory(self) -> Iterator[Content]:
        if not self._explanation.blocks:
            yield tag("p", "The plan has no temporaries: its kernels touch only inputs, weights and outputs.")
            return
        yield tag("p", "Each box is a tensor, at its address for as long as it lives. Point at one for its details.")
        yield memory_charts(self._explanation)
        keys = {**KINDS, "cascade": "cascade: its layers take turns, stripe by stripe"}
        yield tag("p", (tag("span", label, class_=f"key {kind}") for kind, label in keys.items()))

    def _why(self, layer: Layer) -> str:
        if layer.region is not None:
            return "ACL has these pointwise ops" if layer.kind == "map" else f"ACL has an operator for {layer.kind}"
        reasons = (each.removeprefix(_OUTSIDE) for each in self._remarks[layer.nodes] if each.startswith(_OUTSIDE))
        return next(reasons, "a copy that was added after the regions were formed")

    def regions(self) -> Iterator[Content]:
        groups: dict[int | None, list[list[Content]]] = defaultdict(list)
        for number, layer in enumerate(self._explanation.layers):
            groups[layer.region].append([_link(number), _names(layer.nodes), self._why(layer)])
        yield tag(
            "p",
            "A region is a connected part of the graph that the Arm Compute Library has operators for. A kernel's "
            "main op decides for the nodes fused with it. A border costs no launch.",
        )
        for region in sorted(groups, key=lambda region: -1 if region is None else region):
            title = "Outside the regions" if region is None else f"Region {region}"
            inner = [size for each in self._explanation.layers if each.region == region for size in each.inner_bytes]
            gain = f". Joining layers spares it {_count(len(inner), 'tensor')} of {format_size(sum(inner))} in all"
            heading = tag("summary", f"{title}: {_count(len(groups[region]), 'kernel')}{gain if inner else ''}")
            shown = {"open": ""} if region is None else {}
            yield tag("details", heading, table(["kernel", "ONNX nodes", "why"], groups[region]), **shown)

    def kernels(self) -> Iterator[Content]:
        yield tag("p", "In the order in which they finish. Open one for its result, its schedule and its source.")
        columns, style = (["ms", "", "GFLOP/s", "GB/s"], "row") if self._slowest else ([], "row untimed")
        yield tag("div", (tag("b", each) for each in ["", "kind", *columns, "ONNX nodes"]), class_=style)
        for number, layer in enumerate(self._explanation.layers):
            launches = [self._launches[step] for step in layer.steps if step in self._launches]
            speed = self._speed(launches, self._seconds[number]) if columns else []
            cells = [number, layer.kind, *speed, _names(layer.nodes)]
            row = tag("summary", (tag("span", cell) for cell in cells), class_=style)
            details = tag("div", self._details(number, layer, launches))
            yield tag("details", row, details, class_="layer", id=f"layer-{number}")

    def _speed(self, launches: Sequence[Launch], seconds: float) -> list[Content]:
        if not seconds:
            return ["-", "", "-", "-"]
        amounts = sum(each.flops for each in launches), sum(each.traffic for each in launches)
        rates = (f"{amount / seconds * 1e-9:.1f}" if amount else "-" for amount in amounts)
        return [f"{seconds * 1e3:.3f}", tag("meter", value=seconds / self._slowest), *rates]

    def _details(self, number: int, layer: Layer, launches: Sequence[Launch]) -> Iterator[Content]:
        facts: list[Content] = [f"Result: {describe(layer.result)}"]
        facts.append("Outside the regions" if layer.region is None else f"In region {layer.region}")
        if layer.is_conditional:
            facts.append("In a branch or a loop: its time is that of all its turns, and its sizes those of the last")
        if layer.cascade is not None:
            facts.append(f"In cascade {layer.cascade}, as {_count(len(launches), 'launch')}")
        if layer.config:
            facts.append(("Schedule: ", ", ".join(f"{name}={value}" for name, value in layer.config.items())))
        if not launches:
            yield tag("ul", (tag("li", each) for each in [*facts, "A Python function computes it, on mapped memory"]))
            return
        first = launches[0]
        group = "the driver's choice" if first.local_size is None else "×".join(map(str, first.local_size))
        facts.append(f"Work-items: {'×'.join(map(str, first.global_size))}, in groups of {group}")
        yield tag("ul", (tag("li", each) for each in facts))
        if (shown := self._shown_at.setdefault(first.kernel, number)) == number:
            yield tag("pre", lines(self._plan.kernels[first.kernel].source))
        else:
            yield tag("p", "It shares the source of kernel ", _link(shown), ".")

    def remarks(self) -> Content:
        rows = [
            [_names(nodes), message]
            for nodes, messages in self._remarks.items()
            for message in messages
            if not message.startswith(_OUTSIDE)
        ]
        return table(["ONNX nodes", "what a pass declined, and why"], rows) if rows else tag("p", "No pass declined.")


def page(
    name: str,
    options: Mapping[str, Any],
    explanation: Explanation,
    sizes: Sizes,
    runs: Sequence[Sequence[Timing]],
    device: str,
) -> str:
    """`runs` were timed on `device`, and may be none. They computed the `sizes`."""
    parts, plan = _Page(explanation, sizes, runs), explanation.program.plan
    sections = {
        "Memory": parts.memory(),
        "Regions": parts.regions(),
        "Kernels": parts.kernels(),
        "Remarks": parts.remarks(),
    }
    settings = [f"{port.name}={'x'.join(map(str, port.shape))}" for port in plan.inputs]
    settings += [f"{option}={value}" for option, value in options.items()]
    timed = f"Times are medians of {_count(len(runs), 'run')} on {device}." if runs else "Nothing was run or timed."
    body = tag(
        "body",
        tag("h1", name),
        tag("p", f"Compiled for {plan.target}, with ", _names(settings)),
        tag("p", timed),
        parts.summary(),
        tag("nav", (tag("a", title, href=f"#{title.lower()}") for title in sections)),
        ((tag("h2", title, id=title.lower()), content) for title, content in sections.items()),
    )
    head = tag("head", Markup(_HEAD), tag("title", f"{name}: texelc report"))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"
