"""Plain Python values and frozen dataclasses as builtin attributes, and back."""

import dataclasses
from typing import Any

from texelc.dialects.bindings import ir
from texelc.dialects.size import DimAttr, formula_of
from texelc.runtime.sizes.dim import Dim


def to_attribute(value: Any) -> ir.Attribute:
    """A dataclass becomes a dictionary that leaves out the fields at their defaults."""
    match value:
        case ir.Attribute():
            return value
        case Dim():
            return DimAttr.get(ir.StringAttr.get(value.text))
        case None:
            return ir.TypeAttr.get(ir.NoneType.get())
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case float():
            return ir.FloatAttr.get(ir.F64Type.get(), value)
        case str():
            return ir.StringAttr.get(value)
        case list() | tuple():
            return ir.ArrayAttr.get([to_attribute(item) for item in value])
        case dict():
            return ir.DictAttr.get({key: to_attribute(item) for key, item in value.items()})
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return to_attribute({field.name: item for field, item in fields if item != field.default})


def from_attribute(attribute: ir.Attribute) -> Any:
    match attribute := attribute.maybe_downcast():
        case ir.ArrayAttr():
            return tuple(from_attribute(item) for item in attribute)
        case ir.DenseI64ArrayAttr() | ir.DenseI32ArrayAttr():
            return tuple(attribute)
        case DimAttr():
            return formula_of(attribute)
        case ir.UnitAttr():
            return True
        case ir.TypeAttr() if isinstance(attribute.value, ir.NoneType):
            return None
        case ir.DictAttr():
            return {entry.name: from_attribute(entry.attr) for entry in attribute}
    return attribute.value


def get(op: ir.OpView, name: str, default: Any = None) -> Any:
    """The value of an op's attribute."""
    attributes = op.attributes
    return from_attribute(attributes[name]) if name in attributes else default


def put(op: ir.OpView, name: str, value: Any) -> None:
    op.attributes[name] = to_attribute(value)
