"""Windows, and the kernel maps that a list of sites has collected."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from numbers import Integral
from typing import Any, NamedTuple, SupportsIndex, cast

import torch
from torch import Tensor

from tenon._native import ops

Sizes = int | Sequence[int]
KernelMap = tuple[Tensor, list[int]]


def per_axis(ndim: int, name: str, value: Sizes) -> list[int]:
    values = [cast(SupportsIndex, value)] * ndim if isinstance(value, Integral) else list(cast(Sequence[int], value))
    if len(values) != ndim:
        raise ValueError(f"{name} is {value}; it needs one value, or one for each of {ndim} axes")
    return [int(each) for each in values]


class Kind(IntEnum):
    SUBMANIFOLD = 1
    REGULAR = 2
    TRANSPOSED = 3
    INVERSE = 4


class Window(NamedTuple):
    kind: Kind
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    output_padding: list[int]

    def flat(self) -> tuple[int, ...]:
        return (int(self.kind), *self.kernel, *self.stride, *self.padding, *self.dilation, *self.output_padding)


def revision(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def for_keeping(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Calls an operator whose results are cached. Inference tensors count no revisions, and cannot be saved."""
    if not torch.is_inference_mode_enabled():
        return operator(*arguments)
    with torch.inference_mode(False):
        return operator(*arguments)


class Level:
    """One list of sites, shared by every tensor on it."""

    def __init__(self, indices: Tensor, spatial_shape: list[int], batch_size: int, checked: bool = False) -> None:
        self.indices, self.spatial_shape, self.batch_size = indices, list(spatial_shape), batch_size
        self._revision = revision(indices)
        # Sites that are known to be distinct and inside their grid need no wait for a report.
        self._checked = checked
        self._submanifold_maps: dict[tuple[int, ...], KernelMap] = {}

    def describes(self, indices: Tensor, spatial_shape: list[int], batch_size: int) -> bool:
        unchanged = indices is self.indices and revision(indices) == self._revision
        return unchanged and list(spatial_shape) == self.spatial_shape and batch_size == self.batch_size

    def after(self, window: Window) -> "Level":
        """The sites that a regular or transposed layer makes from these."""
        indices, shape = for_keeping(
            ops.sparse_find_sites, self.indices, self.batch_size, self.spatial_shape, window.flat()
        )
        return Level(indices, shape, self.batch_size, checked=True)

    def map_to(self, output: "Level", window: Window) -> KernelMap:
        """Submanifold maps are kept. The others serve one layer, so keeping them would only hold memory."""
        flat, keeps_sites = window.flat(), window.kind == Kind.SUBMANIFOLD
        key = (*window.kernel, *window.dilation)
        if keeps_sites and key in self._submanifold_maps:
            return self._submanifold_maps[key]
        target, check = None if keeps_sites else output.indices, not (self._checked and output._checked)
        built: KernelMap = for_keeping(
            ops.sparse_map, self.indices, self.batch_size, self.spatial_shape, flat, target, output.spatial_shape, check
        )
        self._checked = output._checked = True
        if keeps_sites:
            self._submanifold_maps[key] = built
        return built


class Step(NamedTuple):
    """What an ``indice_key`` stands for."""

    window: Window
    input: Level
    output: Level

    def undone(self, level: Level, key: str | None) -> Window:
        """The window that leads back, from a ``level`` that must be like this step's output."""
        found, expected = (f"{len(each.indices)} sites in {each.spatial_shape}" for each in (level, self.output))
        if found != expected:
            raise ValueError(f"the input has {found}, but the layer with indice_key '{key}' gave {expected}")
        kind = Kind.INVERSE if self.window.kind == Kind.REGULAR else Kind.REGULAR
        return self.window._replace(kind=kind, output_padding=[0] * len(self.window.kernel))
