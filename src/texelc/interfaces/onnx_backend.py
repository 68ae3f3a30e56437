"""Runs models and single nodes as `onnx.backend` defines it. `texelc.backend` is its public face."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import texelc


class BackendRep(base.BackendRep):
    def __init__(self, model: texelc.Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, one array, or arrays in the order of the inputs. Outputs are found by place or name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            declared = self.model.inputs
            names = [each.name for each in declared if not each.optional or len(arrays) == len(declared)]
            if len(arrays) != len(names):
                raise texelc.InputError(f"the model takes {len(names)} inputs, not {len(arrays)}")
            inputs = dict(zip(names, arrays, strict=True))
        results, names = self.model.run(inputs), [each.name for each in self.model.outputs]
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))


class Backend(base.Backend):
    """ONNX's device "CPU" stands for host arrays. The work runs on the default OpenCL device."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return str(device).partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Keywords go to `texelc.compile`, except the tolerances that ONNX's runner passes along."""
        if not cls.supports_device(device):
            raise texelc.OptionError(f'the backend\'s device is "CPU", not {device!r}: TEXELC_DEVICE picks a GPU')
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return BackendRep(texelc.compile(model, **options))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.model:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, at the opset in the keyword `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise texelc.InputError(f"the node takes {len(names)} inputs, not {len(inputs)}")
        given = inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs, strict=True)
        feeds = {name: np.asarray(value) for name, value in given}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", ports, results), opset_imports=[opset])
        return cls.run_model(model, feeds, device, **kwargs)
