"""The sparse tensor."""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from tenon._host import outside_graphs
from tenon._native import constants
from tenon._ops import at_sites, sites
from tenon.errors import Error
from tenon.spconv._maps import Kind, Level, SiteSet, Step, Window

# From the features, the residual and the two parts of a map.
Layer = Callable[[Tensor, Tensor | None, Any, Any], Tensor]


class ConvAlgo(Enum):
    """Accepted wherever spconv takes it, and ignored: Tenon has one algorithm."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class SparseConvTensor:
    """Features [N, C] at int32 ``indices`` [N, 1 + D], batch index first.

    With ``spatial_shape=None`` the grid is unbounded and indices may be negative. spconv's tuning arguments are
    accepted and ignored. Rows at one site are summed as a layer's input, and each gets the site's output.
    """

    # Programs copy spconv's bookkeeping from one tensor to another.
    benchmark_record = thrust_allocator = _timer = force_algo = int8_scale = None
    is_quantized = False

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int] | None,
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[str, Step] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        self.features, self.batch_size = features, int(batch_size)
        self.spatial_shape = [] if spatial_shape is None else [int(size) for size in spatial_shape]
        self.grid, self.voxel_num, self.benchmark = grid, voxel_num, benchmark
        self.indice_dict = {} if indice_dict is None else indice_dict
        if features.dim() < 1 or indices.dim() != 2 or features.shape[0] != indices.shape[0]:
            raise ValueError(
                f"features is {list(features.shape)} and indices {list(indices.shape)}, not [N, C] and [N, 1 + D]"
            )
        self.indices = indices

    @property
    def indices(self) -> Tensor:
        return self._level.indices

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self._level = Level(indices, self.spatial_shape, self.batch_size)

    @property
    def _features(self) -> Tensor:
        """Where spconv keeps them, and programs assign them."""
        return self.features

    @_features.setter
    def _features(self, features: Tensor) -> None:
        self.features = features

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 stored the indices themselves, and a cache."""
        self.__dict__.update({name: value for name, value in state.items() if name not in ("indices", "_cached_level")})
        if "indices" in state:
            self.indices = state["indices"]

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def sparity(self) -> float:
        """The share of cells that are sites, as mmcv spells it."""
        return len(self.features) / (self.spatial_size * self.batch_size)

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self.features)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        result = object.__new__(type(self))
        result.__dict__ = self.__dict__.copy()
        result.features = feature
        return result

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        return SparseConvTensor(
            self.features[valid_indices], self.indices[valid_indices], self.spatial_shape, self.batch_size
        )

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self.features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self.replace_feature(
            self.features + (self._rows_of(other) if isinstance(other, SparseConvTensor) else other)
        )

    __radd__ = __add__

    def find_indice_pair(self, key: str | None) -> Step | None:
        return None if key is None else self.indice_dict.get(key)

    @outside_graphs
    def dense(self, channels_first: bool = True) -> Tensor:
        """[batch, C, *spatial_shape], or with the channels last."""
        if self.features.dim() != 2:
            flat = self.replace_feature(self.features.reshape(len(self.features), math.prod(self.features.shape[1:])))
            return torch.unflatten(
                flat.dense(channels_first), 1 if channels_first else -1, self.features.shape[1:] or (1,)
            )
        dense = at_sites.to_dense(
            self.features, self._level.peek(), self.batch_size, self.spatial_shape, not channels_first
        )
        return dense if channels_first else dense.movedim(1, -1)

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The cells of ``x`` [batch, *spatial_shape, C] where some channel is not zero."""
        features, indices = sites.from_dense(x.movedim(-1, 1))
        return cls(features, indices, x.shape[1:-1], len(x))

    def _rows_of(self, other: "SparseConvTensor") -> Tensor:
        """The features of a tensor that is about to be joined with this one, row by row."""
        _expect_same_sites(self._level, other._level)
        return other.features

    def _current_level(self) -> Level:
        """Programs also assign to ``spatial_shape`` and ``batch_size``."""
        level = self._level
        if list(self.spatial_shape) != level.spatial_shape or self.batch_size != level.batch_size:
            self._level = Level(level.indices, [int(size) for size in self.spatial_shape], int(self.batch_size))
        return self._level

    def _on(self, level: Level, features: Tensor) -> "SparseConvTensor":
        result = self.replace_feature(features)
        result._level, result.spatial_shape = level, list(level.spatial_shape)
        return result

    def _through(
        self,
        window: Window,
        key: str | None,
        layer: Layer,
        residual: "SparseConvTensor | None" = None,
        as_capsule: bool = False,
    ) -> "SparseConvTensor":
        """The result of a ``layer``, on the sites of any ``residual``."""
        earlier, level, axes = self.find_indice_pair(key), self._current_level(), len(window.kernel)
        if earlier is not None and earlier.window.kernel != window.kernel:
            raise ValueError(f"indice_key '{key}' belongs to a kernel of {earlier.window.kernel}, not {window.kernel}")
        keeps_sites, makes_sites = window.kind == Kind.SUBMANIFOLD, window.kind in (Kind.REGULAR, Kind.TRANSPOSED)
        asked_for = earlier.sites if earlier is not None and keeps_sites and earlier.input.is_like(level) else None
        input, output, target = level.site_set(axes, asked_for), level, None
        if window.kind == Kind.INVERSE:
            if earlier is None or earlier.window.kind not in (Kind.REGULAR, Kind.TRANSPOSED):
                raise ValueError(f"an inverse layer needs an earlier regular layer with its indice_key, '{key}'")
            window, output, target = earlier.undone(level, key), earlier.input, earlier.input.site_set(axes).handle
        elif makes_sites and input.report is not None:
            raise Error("this layer makes sites, whose number it must wait for, so a CUDA graph cannot capture it")
        if as_capsule and self.features.get_device() != input.device:
            raise Error(f"the features are on {self.features.device} but their sites are on {level.peek().device}")
        # The other maps serve one layer, so keeping them would only hold memory.
        flags = 0 if keeps_sites else constants.SPARSE_MAP_SINGLE_USE
        kernel_map, made, shape = sites.through(
            input.device,
            input=input.handle,
            window=window.fields(),
            target=target,
            flags=flags,
            map="capsule" if as_capsule else True,
            output=makes_sites,
            spatial_shape=makes_sites,
        )
        if makes_sites:
            output = Level(SiteSet(made, input.device, axes), sites.without_zeros(shape), level.batch_size)
        if residual is not None:
            _expect_same_sites(output, residual._level)
        features = layer(self.features, None if residual is None else residual.features, *kernel_map)
        result = self._on(output, input.spoiled_by_faults(features))
        is_new = (
            earlier is None
            or makes_sites
            or (earlier.window.kind == window.kind == Kind.SUBMANIFOLD and input is not earlier.sites)
        )
        if key is not None and is_new:
            result.indice_dict = {**self.indice_dict, key: Step(window, level, output, input if keeps_sites else None)}
        return result


def _expect_same_sites(first: Level, second: Level) -> None:
    if not first.has_sites_of(second):
        counts = " and ".join(str(len(level.peek())) for level in (first, second))
        raise ValueError(f"the tensors must have the same sites in the same order, but their {counts} sites differ")
