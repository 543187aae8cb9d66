"""spconv's voxelisers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tenon._host import outside_graphs
from tenon._ops.sites import voxelize_on_grid
from tenon.voxels import Voxels


class PointToVoxel:
    """Hard voxelisation of one scan, with the same result on every device. Results are on the points' device."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | None = None,
    ) -> None:
        if max_num_voxels < 1 or max_num_points_per_voxel < 1:
            raise ValueError(
                f"the limits on voxels ({max_num_voxels}) and points ({max_num_points_per_voxel}) must be positive"
            )
        self.ndim, self.num_point_features, self.device = (
            len(vsize_xyz),
            num_point_features,
            device or torch.device("cpu"),
        )
        self.max_num_voxels, self.max_num_points_per_voxel = max_num_voxels, max_num_points_per_voxel
        if len(coors_range_xyz) != 2 * self.ndim or not all(size > 0 for size in vsize_xyz):
            raise ValueError(
                f"vsize_xyz is {vsize_xyz} and coors_range_xyz {coors_range_xyz}; each axis needs a positive size "
                "and two bounds"
            )
        # spconv's attributes are in (z, y, x) order, and it rounds the grid in float32.
        lower, upper = list(coors_range_xyz[: self.ndim])[::-1], list(coors_range_xyz[self.ndim :])[::-1]
        self.vsize, self.coors_range = list(vsize_xyz)[::-1], lower + upper
        size, low, high = torch.tensor([self.vsize, lower, upper], dtype=torch.float32, device="cpu")
        self.grid_size: list[int] = (((high - low) / size).double() + 0.5).floor().long().tolist()
        if min(self.grid_size) < 1:
            raise ValueError(f"coors_range_xyz is {coors_range_xyz}, which holds no voxel of {vsize_xyz}")

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The voxels' points [M, max_num_points_per_voxel, F], their (z, y, x) indices, and their point counts."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @outside_graphs
    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The same, and each point's voxel or -1. Unused slots are zero, or with ``empty_mean`` the voxel's mean."""
        if pc.dim() != 2 or pc.shape[1] != self.num_point_features:
            raise ValueError(
                f"pc has shape {list(pc.shape)}; it must be [N, num_point_features = {self.num_point_features}]"
            )
        size, lower, upper = self.vsize[::-1], self.coors_range[: self.ndim][::-1], self.coors_range[self.ndim :][::-1]
        limits = self.max_num_points_per_voxel, self.max_num_voxels
        found = Voxels(*voxelize_on_grid(pc.detach(), None, size, lower, upper, *limits, "mean", self.grid_size[::-1]))
        points = found.points
        if empty_mean:
            used = torch.arange(points.shape[1], device=pc.device) < found.point_counts[:, None]
            points = torch.where(used[..., None], points, found.features[:, None])
        return points, found.coordinates[:, 1:].contiguous(), found.point_counts, found.point_voxels.long()


class _HostArray:
    """What programs ask of a ``cumm.tensorview.Tensor``."""

    def __init__(self, values: Tensor) -> None:
        self._values, self.shape = values, list(values.shape)

    def numpy(self) -> Any:
        return self._values.numpy().copy()

    def numpy_view(self) -> Any:
        return self._values.numpy()


def _points(array: Any) -> Tensor:
    """From NumPy, PyTorch or cumm, in the float32 that spconv computes in."""
    array = array.numpy() if hasattr(array, "numpy_view") else array
    return (array if isinstance(array, Tensor) else torch.from_numpy(array.copy())).float()


class Point2VoxelCPU3d(PointToVoxel):
    """spconv 2's voxeliser for NumPy and cumm arrays. Each result has ``numpy()``."""

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[_HostArray, ...]:
        """The voxels' points, their (z, y, x) indices, and their point counts."""
        return tuple(map(_HostArray, self(_points(points))))

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> tuple[_HostArray, ...]:
        """The same, with a voxel's mean in its unused slots."""
        return tuple(map(_HostArray, self(_points(points), empty_mean=True)))


Point2VoxelCPU1d = Point2VoxelCPU2d = Point2VoxelCPU4d = Point2VoxelCPU3d


class VoxelGenerator:
    """spconv 1.x's voxeliser for NumPy arrays. Its attributes are in (x, y, z) order."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
    ) -> None:
        if full_mean:
            raise ValueError("full_mean is not offered")
        size, bounds = torch.tensor(list(map(float, voxel_size))), torch.tensor(list(map(float, point_cloud_range)))
        self.voxel_size, self.point_cloud_range = size.numpy(), bounds.numpy()
        self.max_num_points_per_voxel, self._max_voxels = max_num_points, max_voxels
        self.grid_size = torch.tensor(self._voxeliser(3, None).grid_size[::-1]).numpy()

    def _voxeliser(self, columns: int, max_voxels: int | None) -> PointToVoxel:
        limits = max_voxels or self._max_voxels, self.max_num_points_per_voxel
        return PointToVoxel(self.voxel_size.tolist(), self.point_cloud_range.tolist(), columns, *limits)

    def generate(self, points: Any, max_voxels: int | None = None) -> Any:
        """The voxels' points, their (z, y, x) indices, and their point counts."""
        return tuple(x.numpy() for x in self._voxeliser(points.shape[-1], max_voxels)(_points(points)))


class VoxelGeneratorV2(VoxelGenerator):
    """The same with its results by name."""

    def generate(self, points: Any, max_voxels: int | None = None) -> Any:
        """``voxels``, ``coordinates``, ``num_points_per_voxel``, ``voxel_point_mask`` and ``voxel_num``."""
        voxels, coordinates, counts = super().generate(points, max_voxels)
        used = torch.arange(voxels.shape[1]).numpy()[:, None] < counts[:, None, None]
        named = {"voxels": voxels, "coordinates": coordinates, "num_points_per_voxel": counts}
        return named | {"voxel_point_mask": used.astype(voxels.dtype), "voxel_num": len(voxels)}


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """Each point's voxel's features, and ``invalid_value`` for a point without a voxel."""
    invalid = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, invalid])[pc_voxel_id.to(seg_res_features.device)]
