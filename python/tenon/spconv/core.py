"""The sparse tensor."""

import copy
import math
from collections.abc import Sequence
from enum import Enum

from torch import Tensor

from tenon._native import ops
from tenon.spconv._maps import KernelMap, Kind, Level, Step, Window


class ConvAlgo(Enum):
    """Accepted wherever spconv takes it, and ignored: Tenon has one algorithm."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class SparseConvTensor:
    """Features [N, C] at int32 ``indices`` [N, 1 + D], batch index first.

    With ``spatial_shape=None`` the grid is unbounded and indices may be negative. spconv's tuning arguments are
    accepted and ignored.
    """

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
        self.features, self.indices, self.batch_size = features, indices, int(batch_size)
        self.spatial_shape = [] if spatial_shape is None else [int(size) for size in spatial_shape]
        self.grid, self.voxel_num, self.benchmark = grid, voxel_num, benchmark
        self.indice_dict = {} if indice_dict is None else indice_dict
        if features.dim() != 2 or indices.dim() != 2 or len(features) != len(indices):
            raise ValueError(
                f"features is {list(features.shape)} and indices {list(indices.shape)}, not [N, C] and [N, 1 + D]"
            )
        self._cached_level = Level(indices, self.spatial_shape, self.batch_size)

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def shadow_copy(self) -> "SparseConvTensor":
        return copy.copy(self)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        result = object.__new__(type(self))
        result.__dict__.update(self.__dict__, features=feature)
        return result

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        return SparseConvTensor(
            self.features[valid_indices], self.indices[valid_indices], self.spatial_shape, self.batch_size
        )

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self.features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self.replace_feature(self.features + (other.features if isinstance(other, SparseConvTensor) else other))

    __radd__ = __add__

    def find_indice_pair(self, key: str | None) -> Step | None:
        return None if key is None else self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """[batch, C, *spatial_shape], or with the channels last."""
        dense: Tensor = ops.sparse_to_dense(
            self.features, self.indices, self.batch_size, self.spatial_shape, not channels_first
        )
        return dense if channels_first else dense.movedim(1, -1)

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The cells of ``x`` [batch, *spatial_shape, C] where some channel is not zero."""
        features, indices = ops.sparse_from_dense(x.movedim(-1, 1))
        return cls(features, indices, x.shape[1:-1], len(x))

    def _level(self, keyed: bool) -> Level:
        """Programs assign to ``indices`` and change it in place, after which the maps no longer hold.

        An inference tensor shows no change, so there, as in spconv, only a known ``indice_key`` reuses a map.
        """
        hidden = self.indices.is_inference() and not keyed
        if hidden or not self._cached_level.describes(self.indices, self.spatial_shape, self.batch_size):
            self._cached_level = Level(self.indices, self.spatial_shape, self.batch_size)
        return self._cached_level

    def _through(self, window: Window, key: str | None) -> tuple[KernelMap, "SparseConvTensor"]:
        """A layer's map, and its result with the features still to be replaced."""
        earlier = self.find_indice_pair(key)
        level = self._level(keyed=earlier is not None)
        if self.indices.shape[1] != 1 + len(window.kernel):
            raise ValueError(f"indices has {self.indices.shape[1]} columns; this layer needs {1 + len(window.kernel)}")
        if earlier is not None and earlier.window.kernel != window.kernel:
            raise ValueError(f"indice_key '{key}' belongs to a kernel of {earlier.window.kernel}, not {window.kernel}")
        makes_sites = window.kind in (Kind.REGULAR, Kind.TRANSPOSED)
        if window.kind == Kind.INVERSE:
            if earlier is None or earlier.window.kind not in (Kind.REGULAR, Kind.TRANSPOSED):
                raise ValueError(f"an inverse layer needs an earlier regular layer with its indice_key, '{key}'")
            window, output = earlier.undone(level, key), earlier.input
        else:
            output = level if window.kind == Kind.SUBMANIFOLD else level.after(window)
        result = self.replace_feature(self.features)
        result.indices, result.spatial_shape, result._cached_level = output.indices, list(output.spatial_shape), output
        if key is not None and (earlier is None or makes_sites):
            result.indice_dict = {**self.indice_dict, key: Step(window, level, output)}
        return level.map_to(output, window), result
