"""The provider of one session: it chooses the nodes to take, and compiles and runs the parts that they form."""

import ctypes
import difflib
import functools
import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from ctypes import byref, c_int64, c_size_t
from typing import Any

import onnx

from texelc._compile import chosen_target
from texelc.compiler.settings.options import Options
from texelc.interfaces.options import PROVIDER, TAKE_SMALL_PARTS, parse_provider_options
from texelc.interfaces.provider import c_api, graphs, memory
from texelc.interfaces.provider.c_api import api, check, describe, ep_api, get, get_list, get_text
from texelc.interfaces.provider.partition import Partition, partition
from texelc.interfaces.provider.parts import REFUSED, Part, Settings, log
from texelc.interfaces.provider.support import Support, drop_unknown_defaults
from texelc.interfaces.tensors import dtype_numbered
from texelc.runtime.common import forks
from texelc.runtime.common.errors import Error, OptionError
from texelc.runtime.format.target import Target

_PREFIX = f"ep.{PROVIDER.lower()}."
"""onnxruntime puts this before the name of each of the provider's options."""
_INFO = 1
_SIDES = "Inputs", "Outputs"
_CHOICES = "precision", "memory", "optimize", "quantize"


class FusedNode:
    """It passes tensors between onnxruntime and a part.

    `session_outputs` are the tensors that a caller may bind to the device. They are None for a part of a subgraph,
    whose tensors stay in host memory: an op such as BeamSearch reads and writes those at their addresses.
    """

    def __init__(self, part: Part, node: int, taken: Collection[str], session_outputs: Collection[str] | None) -> None:
        self.part, self._in_main_graph = part, session_outputs is not None
        inputs, self._outputs = (list(map(graphs.name_of, get_list("Node", each, node))) for each in _SIDES)
        self._inputs = [(index, name) for index, name in enumerate(inputs) if name in taken]
        self._usage = {name: memory.Usage() for name in self._outputs if name in (session_outputs or ())}

    def compute(self, context: int) -> None:
        forks.check_driver()
        buffers, inputs = self.part.buffers if self._in_main_graph else None, {}
        for index, name in self._inputs:
            code, shape, address = describe(get(api.KernelContext_GetInput, context, index))
            inputs[name] = memory.load(address, dtype_numbered(code), shape, buffers)
        # onnxruntime does not say where an output will go. One that the host will want is best fetched with the run.
        results = self.part.run(inputs, {name for name, usage in self._usage.items() if not usage.went_to_host})
        for index, name in enumerate(self._outputs):
            result, usage = results[name], self._usage.get(name)
            if usage:
                usage.went_to_host = False
            sizes = (c_int64 * len(result.shape))(*result.shape)
            if value := get(api.KernelContext_GetOutput, context, index, sizes, len(sizes)):
                memory.store(get(api.GetTensorMutableData, value), result, usage)


class Provider:
    def __init__(self, session_options: int, logger: int) -> None:
        self._entries, self._logger = c_api.config_entries(session_options), logger
        self._session_options = get(api.CloneSessionOptions, session_options)
        self._is_replaced: dict[str, bool] = {}
        self._logged: set[str] = set()
        self._failure: Error | None = None
        self._main_outputs: set[str] | None = None
        """These are the outputs of the graph that is being partitioned, unless that is a subgraph."""

    def close(self) -> None:
        api.ReleaseSessionOptions(self._session_options)

    @functools.cached_property
    def _settings(self) -> Settings:
        entries = self._entries
        given = {key.removeprefix(_PREFIX): text for key, text in entries.items() if key.startswith(_PREFIX)}
        options = parse_provider_options(given)
        Options(**{name: options[name] for name in _CHOICES if name in options})  # It checks the values.
        may_use_cpu = entries.get("session.disable_cpu_ep_fallback") != "1"
        return Settings(options, json.loads(entries.get(REFUSED, "{}")), may_use_cpu)

    def choose(self, graph: int, support_info: int) -> None:
        """Tells onnxruntime which groups of a graph's nodes to fuse. It asks for each subgraph before its parent."""
        nodes = get_list("Graph", "Nodes", graph)
        try:
            parts, self._failure = self._parts(graph, nodes), None
        except Error as error:
            # onnxruntime would carry on without the provider. It stops only if compiling fails.
            parts, self._failure = [[0]] if nodes else [], error
        drop_constants = (ctypes.c_uint32 * 2)(c_api.VERSION, True)
        for part in parts:
            handles = (c_size_t * len(part))(*(nodes[n] for n in part))
            check(ep_api.EpGraphSupportInfo_AddNodesToFuse(support_info, handles, len(handles), drop_constants))

    def _parts(self, graph: int, nodes: Sequence[int]) -> list[list[int]]:
        options, parent = self._settings.options, get(api.Graph_GetParentNode, graph)
        target = chosen_target(options.get("target"), options.get("device"))
        model = graphs.read_model(graph, nodes, with_weights=False)
        self._main_outputs = None if parent else {each.name for each in model.graph.output}
        if parent:
            around = graphs.read_model(graph, [parent], with_weights=False)
            if not self._support(around, target, {}).refusal(around.graph.node[0]):
                return []  # The parent can be taken whole.
        elif REFUSED not in self._entries:
            _check_names(options, model.graph)
        owners = {
            proto.name: get_text(api.Node_GetEpName, node) for proto, node in zip(model.graph.node, nodes, strict=True)
        }
        take_all = options.get(TAKE_SMALL_PARTS) or not self._settings.may_use_cpu
        found = partition(model.graph, self._support(model, target, owners).refusal, take_small_parts=bool(take_all))
        self._report(
            model.graph, found, f'a subgraph of "{get_text(api.Node_GetName, parent)}"' if parent else "the graph"
        )
        for name in () if parent else options.get("last_position") or ():
            _check_last_position(name, model.graph, found)
        return found.parts

    def _support(self, model: onnx.ModelProto, target: Target, owners: Mapping[str, str]) -> Support:
        constants = {each.name for graph in graphs.graphs_in(model.graph) for each in graph.initializer}

        def vetoed(node: onnx.NodeProto) -> str | None:
            if owner := owners.get(node.name):
                return f"{owner} has taken it"
            for name in node.input:
                if name in constants and self._has_own_value(name):
                    return f'add_initializer replaces "{name}", and onnxruntime gives that value only to the CPU'
            return self._settings.refused.get(node.name)

        return Support(model, target, vetoed)

    def _has_own_value(self, name: str) -> bool:
        """Tells whether the session's options replace an initializer. They cannot be read, but refuse a name twice."""
        if name not in self._is_replaced:
            status = api.AddInitializer(self._session_options, name.encode(), _any_tensor())
            self._is_replaced[name] = not c_api.succeeded(status)
        return self._is_replaced[name]

    def _report(self, graph: onnx.GraphProto, found: Partition, where: str) -> None:
        by_reason = defaultdict(list)
        for n, reason in sorted(found.left.items()):
            by_reason[reason].append(f'{graph.node[n].op_type} "{graph.node[n].name}"')
        count = f"{len(found.parts)} part{'s' * (len(found.parts) != 1)}"
        lines = [f"texelc takes {sum(map(len, found.parts))} of the {len(graph.node)} nodes of {where}, in {count}"]
        lines += [f"it leaves {', '.join(labels)}: {reason}" for reason, labels in by_reason.items()]
        if (text := "\n  ".join(lines)) not in self._logged:
            self._logged.add(text)
            log.info("%s", text)
            check(api.Logger_LogMessage(self._logger, _INFO, text.encode(), b"texelc", 0, b"GetCapability"))

    def compile(self, graph: int, node: int) -> FusedNode:
        """Returns what runs a part, given its nodes as a graph and the node that stands for them."""
        if self._failure is not None:
            raise self._failure
        model = graphs.read_model(graph, get_list("Graph", "Nodes", graph), with_weights=True)
        drop_unknown_defaults(model)
        taken = {each.name for each in model.graph.input}
        return FusedNode(Part(model, self._settings), node, taken, self._main_outputs)


@functools.cache
def _any_tensor() -> int:
    on_cpu, number = get(api.CreateCpuMemoryInfo, 0, 0), c_api.forever(ctypes.c_float())
    return get(api.CreateTensorWithDataAsOrtValue, on_cpu, byref(number), 4, None, 0, onnx.TensorProto.FLOAT)


def _check_names(options: Mapping[str, Any], graph: onnx.GraphProto) -> None:
    """Raises if an option names something that the session's graph lacks. Each part sees only its own names."""
    inputs, outputs = ({each.name for each in side} for side in (graph.input, graph.output))
    state, shapes = options.get("state"), options.get("shapes") or []
    pairs, listed = state if isinstance(state, dict) else {}, shapes if isinstance(shapes, list) else [shapes]
    if state not in (None, "auto", pairs) or not all(isinstance(each, dict) for each in listed):
        raise OptionError('state must be "auto", None or a dict of names, and shapes a dict or a list of dicts')
    for option, names, kind, known in (
        ("keep_fp32", options.get("keep_fp32") or [], "node", graphs.node_names(graph)),
        ("last_position", options.get("last_position") or [], "output", outputs),
        ("state", list(pairs), "input", inputs),
        ("state", list(pairs.values()), "output", outputs),
        ("shapes", [name for each in listed for name in each], "input", inputs),
    ):
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise OptionError(f"{option} must hold the names of {kind}s, not {names!r:.80}")
        for name in names:
            if name not in known:
                hint = "".join(f': did you mean "{near}"?' for near in difflib.get_close_matches(name, known, 1))
                raise OptionError(f'{option} names "{name}", but onnxruntime\'s graph has no such {kind}{hint}')


def _check_last_position(name: str, graph: onnx.GraphProto, found: Partition) -> None:
    """Raises unless one part both computes an output and holds all the nodes that need the whole of it."""
    touching = {n for n, node in enumerate(graph.node) if name in (*node.output, *graphs.reads_of(node))}
    if not touching or not any(touching.issubset(part) for part in found.parts):
        raise OptionError(
            f'last_position names "{name}", which is computed or read outside texelc\'s part of the graph'
        )
