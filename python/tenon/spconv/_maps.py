"""Windows, and what a sparse tensor knows of its sites."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from numbers import Integral
from typing import Any, NamedTuple, SupportsIndex, cast

import torch
from torch import Tensor

from tenon._native import constants
from tenon._ops import sites as ops
from tenon._ops.at_sites import sites_of

Sizes = int | Sequence[int]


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

    def fields(self) -> dict[str, Any]:
        """A ``tenon_sparse_window``."""
        kind, kernel, stride, padding, dilation, output_padding = self
        if not len(kernel) == len(stride) == len(padding) == len(dilation) == len(output_padding):
            raise ValueError(f"{self} needs a value for each axis in every part")
        return {
            "kind": kind,
            "kernel": kernel,
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "output_padding": output_padding,
        }


def _is_capturing(device: int) -> bool:
    return device >= 0 and torch.cuda.is_current_stream_capturing()


@dataclass
class SiteSet:
    """The library's copy of a level's sites, which keeps their maps."""

    handle: ops.Handle
    device: int
    axes: int
    # Of the indices when they were copied.
    revision: int = 0
    # A graph cannot wait for a check, so a copy that it makes has its faults recorded here.
    report: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """It is not a storage format, and comes back as None."""
        return type(None), ()

    def spoiled_by_faults(self, features: Tensor) -> Tensor:
        """NaN throughout in a replay whose indices are duplicated or out of range."""
        return features if self.report is None else features.masked_fill(self.report[:1] != 0, torch.nan)


class Level:
    """One list of sites on a grid, shared by every tensor on it.

    Sites that a layer made are the library's own until someone asks for their indices. From then on, as with those that
    a caller gave, nothing can prove that they are unchanged, so each layer reads them anew.
    """

    def __init__(self, sites: Tensor | SiteSet, spatial_shape: list[int], batch_size: int) -> None:
        self._sites, self.spatial_shape, self.batch_size = sites, list(spatial_shape), batch_size

    def __getstate__(self) -> dict[str, Any]:
        return {"indices": self.indices, "spatial_shape": self.spatial_shape, "batch_size": self.batch_size}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sites, self.spatial_shape, self.batch_size = state["indices"], state["spatial_shape"], state["batch_size"]

    @property
    def indices(self) -> Tensor:
        if isinstance(self._sites, SiteSet):
            self._sites = self.peek().clone()
        return self._sites

    def peek(self) -> Tensor:
        """The indices, for Tenon to read."""
        return ops.coordinates_of(self._sites.handle) if isinstance(self._sites, SiteSet) else self._sites

    def is_like(self, other: "Level") -> bool:
        return self._sites is other._sites and (self.spatial_shape, self.batch_size) == (
            other.spatial_shape,
            other.batch_size,
        )

    def has_sites_of(self, other: "Level") -> bool:
        return self._sites is other._sites or torch.equal(self.peek(), other.peek())

    def revision(self) -> int:
        return 0 if isinstance(self._sites, SiteSet) or self._sites.is_inference() else self._sites._version

    def site_set(self, axes: int, asked_for: SiteSet | None = None) -> SiteSet:
        """``asked_for`` is the copy that an ``indice_key`` names, which serves unless it is plainly out of date."""
        indices = self._sites
        if (columns := 1 + indices.axes if isinstance(indices, SiteSet) else indices.shape[-1]) != 1 + axes:
            raise ValueError(f"indices has {columns} columns; this layer needs {1 + axes}")
        if isinstance(indices, SiteSet):
            return indices
        device, revision = indices.get_device(), self.revision()
        captured, frame, report = _is_capturing(device), None, None
        if asked_for is not None and asked_for.revision == revision and (asked_for.report is not None) == captured:
            return asked_for
        if captured:
            frame, report = ops.create_frame(
                device, device=device, flags=constants.SPARSE_FRAME_NO_WAIT, frame=True, report=True
            )
        sites = sites_of(indices, self.batch_size, self.spatial_shape)
        return SiteSet(ops.create_set(device, frame=frame, sites=sites, set=True)[0], device, axes, revision, report)


class Step(NamedTuple):
    """What an ``indice_key`` stands for."""

    window: Window
    input: Level
    output: Level
    sites: SiteSet | None = None

    def undone(self, level: Level, key: str | None) -> Window:
        """The window that leads back, from a ``level`` that must be like this step's output."""
        if level is not self.output:
            found, expected = (f"{len(each.peek())} sites in {each.spatial_shape}" for each in (level, self.output))
            if found != expected:
                raise ValueError(f"the input has {found}, but the layer with indice_key '{key}' gave {expected}")
        kind = Kind.INVERSE if self.window.kind == Kind.REGULAR else Kind.REGULAR
        return self.window._replace(kind=kind, output_padding=[0] * len(self.window.kernel))
