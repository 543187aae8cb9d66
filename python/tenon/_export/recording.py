"""What a trace has seen: nodes, and which tensors their results are."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tenon.errors import Error
from tenon.spconv import SparseConvTensor
from tenon.spconv._maps import Level

INPUT = "input"


class ExportError(Error):
    """The module does something that a network file cannot hold."""


class Value(NamedTuple):
    name: str
    sites: "Sites | None"
    """None for a dense tensor."""


@dataclass(eq=False)
class Sites:
    """A list of sites, under each ``Level`` that has stood for it."""

    levels: list[Level] = field(default_factory=list)
    indices: Tensor = field(default_factory=lambda: torch.empty(0))
    """A copy, from when they were made."""
    value: str = INPUT
    """One that is on them."""


class Node(NamedTuple):
    name: str
    operator: str
    """Those of Tenon's domain start with "tenon."."""
    inputs: list[str | Tensor]
    attributes: dict[str, Any]


class Start(NamedTuple):
    indices: Tensor
    spatial_shape: list[int]
    batch_size: int


class Recording:
    def __init__(self, features: Tensor, indices: Tensor) -> None:
        self.features, self.first = features.detach().clone(), Sites(indices=indices.detach().int().clone())
        self.nodes: list[Node] = []
        self.outputs: list[tuple[str, str, list[int | str]]] = []
        """Each one's name, value and shape."""
        self.path = [""]
        """Of the modules that are running."""
        self._sites, self._names = [self.first], {INPUT, "features", "indices", "points"}
        # By id, with the tensor itself so that the id stays its own.
        self._values: dict[int, tuple[Tensor, Value]] = {id(features): (features, Value(INPUT, self.first))}
        self._indices: dict[int, tuple[Tensor, Sites | str]] = {id(indices): (indices, self.first)}

    def refuse(self, what: str) -> NoReturn:
        where = f"module '{self.path[-1]}'" if self.path[-1] else "the top module"
        raise ExportError(f"cannot export {what}, in {where}")

    def start(self) -> Start:
        if not self.first.levels:
            raise ExportError("the module gives its input to no layer of tenon.spconv")
        return Start(self.first.indices, self.first.levels[0].spatial_shape, self.first.levels[0].batch_size)

    def find(self, tensor: object) -> Value | None:
        return self._values.get(id(tensor), (None, None))[1]

    def value(self, tensor: object, operation: str) -> Value:
        return self.find(tensor) or self.refuse(f"{operation} with an operand that does not come from the features")

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._values[id(tensor)] = tensor, value

    def unique(self, name: str) -> str:
        name = next(
            it for it in (name, *(f"{name}_{n}" for n in range(2, len(self._names) + 2))) if it not in self._names
        )
        self._names.add(name)
        return name

    def add(self, operator: str, inputs: list[Any], sites: Sites | None, **attributes: Any) -> Value:
        """An input is a value, a constant, or None."""
        name = self.unique(f"{self.path[-1]}/{operator.removeprefix('tenon.')}".lstrip("/"))
        given = [
            it.name if isinstance(it, Value) else "" if it is None else self._constant(it, operator) for it in inputs
        ]
        self.nodes.append(Node(name, operator, given, attributes))
        return Value(name, sites)

    def _constant(self, tensor: Tensor, operator: str) -> Tensor:
        if self.find(tensor) or self.origin_of(tensor):
            self.refuse(f"{operator} with weights that depend on the input")
        return tensor.detach().to("cpu", copy=True)

    def origin_of(self, tensor: object) -> Sites | str | None:
        """For indices, their sites; for what is computed from indices, the operation that did it."""
        if id(tensor) in self._indices:
            return self._indices[id(tensor)][1]
        return next((it for it in self._sites if any(level._sites is tensor for level in it.levels)), None)

    def set_origin(self, tensor: Tensor, origin: Sites | str) -> None:
        self._indices[id(tensor)] = tensor, origin

    def new_sites(self, level: Level) -> Sites:
        self._sites.append(Sites([level], level.peek().clone()))
        return self._sites[-1]

    def sites_of(self, level: Level) -> Sites:
        found = next((it for it in self._sites if any(level is known for known in it.levels)), None)
        origin = found or self.origin_of(level._sites)
        if not isinstance(origin, Sites):
            self.refuse(f"a sparse tensor on indices from {origin or 'outside the example'}")
        if not torch.equal(level.peek(), origin.indices):
            self.refuse("a sparse tensor whose indices were changed in place")
        grids = {(tuple(it.spatial_shape), it.batch_size) for it in (*origin.levels, level)}
        if len(grids) > 1:
            self.refuse("a change of a sparse tensor's spatial_shape or batch_size")
        origin.levels += [] if found else [level]
        return origin

    def sparse(self, tensor: SparseConvTensor, operation: str) -> Value:
        value, sites = self.value(tensor.features, operation), self.sites_of(tensor._current_level())
        if value.sites is None or not torch.equal(value.sites.indices, sites.indices):
            self.refuse(f"{operation} on features that belong to other sites")
        return Value(value.name, sites)
