"""Spells the parameters of torch's schemas from an operator's members and its record.

A released schema is frozen. So the members of an operator's first release come first, and those
appended since come last, with their defaults.
"""

from typing import Any, NamedTuple

from treadle._native import Operator
from treadle._record import Extra, Record

_SCALAR_TYPES = {"real": "float", "integer": "int", "flag": "bool"}


class Parameter(NamedTuple):
    schema_type: str
    name: str
    has_default: bool = False
    default: Any = None
    is_host_copy: bool = False  # It is on the CPU, wherever the other tensors are.

    def __str__(self) -> str:
        return f"{self.schema_type} {self.name}" + (f"={self.default}" if self.has_default else "")

    @property
    def is_tensor(self) -> bool:
        return self.schema_type.startswith("Tensor")


PROVIDER = Parameter("str?", "provider", has_default=True)
POLICY = Parameter("str?", "policy", has_default=True)


def _members(record: Record) -> list[tuple[Parameter, bool]]:
    """Each member, and whether it is written."""
    operator = Operator(record.name)
    members = []
    for index, (name, kind, is_optional, is_written) in enumerate(operator.members):
        if name in record.omits:
            continue
        schema_type = _SCALAR_TYPES.get(kind) or (f"Tensor(a{index}!)" if is_written else "Tensor")
        default = operator.defaults[name]
        if kind == "list":
            schema_type, default = f"{schema_type}[]", []
        elif kind == "tensor" and is_optional:
            schema_type += "?"
        schema_type = record.schema_types.get(name, schema_type)
        parameter = Parameter(
            schema_type, name, name in operator.appended, default, name in operator.host_copies
        )
        members.append((parameter, is_written))
    return members


def writer_parameters(record: Record) -> list[Parameter]:
    """Of `<op>_out`, which takes every member."""
    members = [member for member, _ in _members(record)]
    first = [member for member in members if not member.has_default]
    return [*first, PROVIDER, *members[len(first) :]]


def extras_of(record: Record, member: str) -> list[Extra]:
    sources = record.results[member].sources if member in record.results else ()
    return [source for source in sources if isinstance(source, Extra)]


def functional_parameters(record: Record) -> list[Parameter]:
    """Of `<op>`, which takes the inputs, and in place of each result its extras."""
    inputs, extras, appended = [], [], []
    for member, is_written in _members(record):
        own = [
            # An appended result is off by default, like the member itself.
            Parameter(each.schema_type, each.name, member.has_default, _off(each.schema_type))
            for each in extras_of(record, member.name)
        ]
        if member.has_default:
            appended += own if is_written else [member]
        elif is_written:
            extras += own
        else:
            inputs.append(member)
    parameters: dict[str, Parameter] = {}
    for parameter in (*inputs, *extras, PROVIDER, POLICY, *appended):
        parameters.setdefault(parameter.name, parameter)  # Results may share an extra.
    return list(parameters.values())


def _off(schema_type: str) -> Any:
    return [] if schema_type.endswith("[]") else False if schema_type == "bool" else None


def functional_results(record: Record) -> list[str]:
    return ["Tensor?" if result.is_optional else "Tensor" for result in record.results.values()]
