"""Points to voxels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tenon._host import outside_graphs
from tenon._ops import sites as ops


class Voxels(NamedTuple):
    features: Tensor
    """[M, F]: the reduction of each voxel's kept points."""
    coordinates: Tensor
    """int32 [M, 1 + D]: (batch, z, y, x)."""
    points: Tensor
    """[M, max_points, F]: the kept points and then zeros."""
    point_counts: Tensor
    """int32 [M]: how many points each voxel keeps."""
    point_voxels: Tensor
    """int32 [N]: each point's voxel, or -1."""
    spatial_shape: list[int]
    """(z, y, x); empty for an unbounded grid."""


@outside_graphs
def voxelize(
    points: Tensor,
    voxel_size: Sequence[float],
    point_range: Sequence[float] | None = None,
    *,
    batch_offsets: Tensor | None = None,
    max_points: int = 0,
    max_voxels: int = 0,
    reduction: str = "mean",
) -> Voxels:
    """Groups ``points`` [N, F], whose first columns are (x, y, z), into voxels.

    ``point_range`` is the lower corner and then the upper one; without it the grid is unbounded. Sample b is the rows
    from ``batch_offsets[b]``, which starts at 0, up to the next entry.

    With ``max_points``, voxelisation is hard, by spconv's rules;
    without, it is dynamic, by mmcv's. ``reduction`` is "sum", "mean" or "max".
    """
    size, bounds = (
        [float(value) for value in voxel_size],
        [] if point_range is None else [float(v) for v in point_range],
    )
    offsets = None if batch_offsets is None else batch_offsets.to(points.device)
    if offsets is not None and offsets.dtype != torch.int32:
        # What int32 cannot hold must not wrap round to a valid offset.
        offsets = offsets.double().clamp(-1, 2**31 - 1).int()
    return Voxels(
        *ops.voxelize(
            points, offsets, size, bounds[: len(size)], bounds[len(size) :], max_points, max_voxels, reduction
        )
    )
