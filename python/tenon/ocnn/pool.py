"""Pooling, unpooling and reading features at points, with ocnn's constructors."""

from collections.abc import Sequence

from torch import Tensor, nn

from tenon._ops import at_sites, sparse
from tenon.ocnn._maps import AnyOctree, copy_rows, kernel_map, kernel_of, layer_kernel, level_sites, longest_side

_CHILDREN = (2, 2, 2)


def octree_pad(data: Tensor, octree: AnyOctree, depth: int, val: float = 0.0) -> Tensor:
    """From the non-empty rows to the stored ones, with ``val`` for the empty."""
    if data.is_floating_point() and data.dim() == 2 and val == 0:
        return copy_rows(data, octree, depth, from_nempty=True)
    stored = len(level_sites(octree, depth, False)[0])
    return data.new_full((stored, *data.shape[1:]), val).index_copy(0, octree.nempty_index(depth), data)


def octree_depad(data: Tensor, octree: AnyOctree, depth: int) -> Tensor:
    """From a row for each stored node to one for each non-empty node."""
    if data.is_floating_point() and data.dim() == 2:
        return copy_rows(data, octree, depth, from_nempty=False)
    return data[octree.nempty_mask(depth)]


class OctreeMaxPool(nn.Module):
    """To ``depth - 1``. The indices are the child that won, for each non-empty parent."""

    def __init__(self, nempty: bool = False, return_indices: bool = False) -> None:
        super().__init__()
        self.nempty, self.return_indices = nempty, return_indices

    def forward(self, data: Tensor, octree: AnyOctree, depth: int) -> Tensor | tuple[Tensor, Tensor]:
        result, winners = sparse.max_pool(data, *kernel_map(octree, depth, _CHILDREN, 2, self.nempty))
        pooled = result if self.nempty else octree_pad(result, octree, depth - 1)
        return (pooled, winners.long()) if self.return_indices else pooled


class OctreeMaxUnpool(nn.Module):
    """To ``depth + 1``."""

    def __init__(self, nempty: bool = False) -> None:
        super().__init__()
        self.nempty = nempty

    def forward(self, data: Tensor, indices: Tensor, octree: AnyOctree, depth: int) -> Tensor:
        through = kernel_map(octree, depth + 1, _CHILDREN, 2, self.nempty)
        return sparse.unpool(data if self.nempty else octree_depad(data, octree, depth), indices.int(), *through)


class OctreeAvgPool(nn.Module):
    """Divides by the neighbours present. At stride 2 it gives only the non-empty parents, as ocnn does."""

    def __init__(self, kernel_size: Sequence[int], stride: int, nempty: bool = False) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.nempty = list(kernel_of(kernel_size, stride)), stride, nempty

    def forward(self, data: Tensor, octree: AnyOctree, depth: int) -> Tensor:
        through = kernel_map(octree, depth, layer_kernel(self), self.stride, self.nempty)
        return sparse.pool(data, *through, "mean", "none")


class OctreeGlobalPool(nn.Module):
    """Each sample's mean, and zeros for an empty one."""

    def __init__(self, nempty: bool = False) -> None:
        super().__init__()
        self.nempty = nempty

    def forward(self, data: Tensor, octree: AnyOctree, depth: int) -> Tensor:
        return at_sites.global_pool(data, *level_sites(octree, depth, self.nempty), "mean")


class _AtPoints(nn.Module):
    def __init__(self, method: str = "linear", nempty: bool = False) -> None:
        super().__init__()
        if method not in ("linear", "nearest"):
            raise ValueError(f"method is '{method}'; it must be linear or nearest")
        self.method, self.nempty = method, nempty

    def _read(
        self, data: Tensor, octree: AnyOctree, depth: int, points: Tensor, samples: Tensor, origin: float, scale: float
    ) -> Tensor:
        sites = level_sites(octree, depth, self.nempty)
        return at_sites.interpolate(data, *sites, points, samples.int(), self.method == "linear", origin, scale)


class OctreeInterp(_AtPoints):
    """The features at ``pts`` [N, 4], as (x, y, z, batch). Bounds are always checked, and ``pts`` is left unchanged."""

    def __init__(
        self, method: str = "linear", nempty: bool = False, bound_check: bool = False, rescale_pts: bool = True
    ) -> None:
        super().__init__(method, nempty)
        self.rescale_pts = rescale_pts

    def forward(
        self,
        data: Tensor,
        octree: AnyOctree,
        depth: int,
        pts: Tensor,
        bbmin: Tensor | float = -1,
        bbmax: Tensor | float = 1,
    ) -> Tensor:
        if pts.shape[1:] != (4,):
            raise ValueError(f"pts has shape {list(pts.shape)}; it must be [N, 4], as (x, y, z, batch)")
        points = pts[:, :3]
        if not self.rescale_pts:
            return self._read(data, octree, depth, points, pts[:, 3], 0.0, 1.0)
        points, origin = (points - bbmin, 0.0) if isinstance(bbmin, Tensor) else (points, float(bbmin))
        return self._read(data, octree, depth, points, pts[:, 3], origin, 2**depth / longest_side(bbmin, bbmax))


class OctreeUpsample(_AtPoints):
    """The features at the centres of a deeper level's nodes."""

    def forward(self, data: Tensor, octree: AnyOctree, depth: int, target_depth: int | None = None) -> Tensor:
        target = depth + 1 if target_depth is None else target_depth
        if target < depth:
            raise ValueError(f"target_depth is {target}; it cannot be above depth {depth}")
        cells = level_sites(octree, target, self.nempty)[0]
        return self._read(data, octree, depth, cells[:, 1:].float(), cells[:, 0], -0.5, 2.0 ** (depth - target))
