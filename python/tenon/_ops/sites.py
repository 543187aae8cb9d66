"""The library's site sets and octrees, and the operators that make sites with them.

Their arrays are Tenon's own memory, so whatever goes to a user is a copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenon._autograd import Optional, without_gradient
from tenon._dispatch import operator
from tenon._native import bind, constants
from tenon._ops.at_sites import reduced, sites_of, values_at
from tenon._ops.sparse import Ints, KernelMap, reduction_code
from tenon.errors import Error

Handle = Any
create_frame, create_set = bind("sparse_frame_create"), bind("sparse_site_set_create")
through, view = bind("sparse_site_set_through"), bind("sparse_site_set_view")
build_tree, tree_from_keys = bind("sparse_tree_build"), bind("sparse_tree_from_keys")
set_tree_rows, tree_level, tree_map = bind("sparse_tree_set_rows"), bind("sparse_tree_level"), bind("sparse_tree_map")
_VOXELIZE, _FROM_DENSE = bind("sparse_site_set_voxelize"), bind("sparse_site_set_from_dense")

WINDOW_PARTS = "kernel", "stride", "padding", "dilation", "output_padding"


def coordinates_of(site_set: Handle) -> Tensor:
    coordinates: Tensor = view(-1, set=site_set, coordinates=True)[0]
    return coordinates


def without_zeros(shape: Ints) -> list[int]:
    return [size for size in shape[:4] if size]


def _window(flat: Ints, coordinates: Tensor) -> dict[str, Any]:
    axes = len(flat) // 5
    if len(flat) % 5 != 1 or coordinates.shape[1:] != (1 + axes,):
        raise Error(f"window is {list(flat)}; it must be a kind and five values for each axis of the coordinates")
    return {"kind": flat[0]} | {name: flat[1 + index * axes :][:axes] for index, name in enumerate(WINDOW_PARTS)}


def _set_of(coordinates: Tensor, batch_size: int, spatial_shape: Ints, check: bool = True) -> Handle:
    sites, flags = sites_of(coordinates, batch_size, spatial_shape), 0 if check else constants.SPARSE_SOUND
    return create_set(coordinates.get_device(), sites=sites, flags=flags, set=True)[0]


@operator("sparse_find_sites(Tensor coordinates, int batch_size, int[] spatial_shape, int[] window) -> (Tensor, int[])")
def find_sites(coordinates: Tensor, batch_size: int, spatial_shape: Ints, window: Ints) -> tuple[Tensor, list[int]]:
    input = _set_of(coordinates, batch_size, spatial_shape)
    found, shape = through(
        coordinates.get_device(), input=input, window=_window(window, coordinates), output=True, spatial_shape=True
    )
    return coordinates_of(found).clone(), without_zeros(shape)


@operator(
    "sparse_map(Tensor coordinates, int batch_size, int[] spatial_shape, int[] window, Tensor? output_coordinates, "
    "int[] output_shape, bool check, bool reused=False) -> (Tensor, int[])"
)
def map_between(
    coordinates: Tensor,
    batch_size: int,
    spatial_shape: Ints,
    window: Ints,
    output_coordinates: Optional,
    output_shape: Ints,
    check: bool,
    _reused: bool = False,
) -> KernelMap:
    input = _set_of(coordinates, batch_size, spatial_shape, check)
    target = None if output_coordinates is None else _set_of(output_coordinates, batch_size, output_shape, check)
    found: KernelMap = through(
        coordinates.get_device(), input=input, window=_window(window, coordinates), target=target, map=True
    )[0]
    return found


@operator("sparse_from_dense(Tensor dense) -> (Tensor, Tensor)")
def from_dense(dense: Tensor) -> tuple[Tensor, Tensor]:
    coordinates = coordinates_of(_FROM_DENSE(dense.get_device(), dense=dense, set=True)[0]).clone()
    return values_at(dense, coordinates), coordinates


def voxelize_on_grid(
    points: Tensor,
    batch_offsets: Optional,
    voxel_size: Sequence[float],
    range_min: Sequence[float],
    range_max: Sequence[float],
    max_points: int,
    max_voxels: int,
    reduction: str,
    grid_size: Ints = (),
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, list[int]]:
    axes, hard, code = len(voxel_size), max_points != 0, reduction_code(reduction)
    if not 1 <= axes <= 4 or len(range_min) != len(range_max) or not {len(range_min), len(grid_size)} <= {0, axes}:
        raise Error("voxelize: voxel_size must have 1 to 4 entries, and range_min and range_max as many or none")
    settings = {
        "points": points,
        "batch_offsets": batch_offsets,
        "voxel_size": voxel_size,
        "range_min": range_min,
        "range_max": range_max,
        "grid_size": grid_size,
        "max_points": max_points,
        "max_voxels": max_voxels,
        "reduction": code,
        "mode": constants.SPARSE_VOXELIZE_HARD if hard else constants.SPARSE_VOXELIZE_DYNAMIC,
    }
    wanted = {"set": True, "features": True, "voxels": hard, "point_counts": True, "point_voxels": True}
    found, *arrays = _VOXELIZE(
        points.get_device(), settings=settings, dimensions=axes, feature_dtype=points.dtype, **wanted
    )
    coordinates, shape = view(-1, set=found, coordinates=True, spatial_shape=True)
    features, kept, counts, owners = (x.clone() if isinstance(x, Tensor) else x for x in arrays)
    if hard:
        features, kept = (without_gradient("hard voxelisation", x, points) for x in (features, kept))
    else:
        features, kept = (
            reduced("voxelize", points, features, owners, code),
            points.new_empty(len(features), 0, points.shape[1]),
        )
    return features, coordinates.clone(), kept, counts, owners, without_zeros(shape)


voxelize = operator(
    "voxelize(Tensor points, Tensor? batch_offsets, float[] voxel_size, float[] range_min, float[] range_max, int "
    "max_points, int max_voxels, str reduction) -> (Tensor, Tensor, Tensor, Tensor, Tensor, int[])"
)(voxelize_on_grid)


def level_rows(tree: Handle, device: int, depth: int, nempty: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A level's coordinates, keys and children, still in Tenon's memory."""
    flags = constants.SPARSE_OCTREE_NEMPTY * nempty
    sites, keys, children = tree_level(device, tree=tree, depth=depth, flags=flags, set=True, keys=True, children=True)
    return coordinates_of(sites), keys, children


@operator(
    "octree_build(Tensor points, Tensor? batch_indices, int batch_size, int depth) -> (Tensor, Tensor, Tensor, Tensor)"
)
def octree_build(
    points: Tensor, batch_indices: Optional, batch_size: int, depth: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    device, given = points.get_device(), {"points": points, "batch_indices": batch_indices, "batch_size": batch_size}
    tree, leaves, owners = build_tree(device, **given, depth=depth, tree=True, leaves=True, point_leaves=True)
    keys = [tree_level(device, tree=tree, depth=level, occupied=True)[0] for level in range(depth + 1)]
    return (
        torch.stack([pad(x, (0, len(points) - len(x))) for x in keys]),
        owners.new_tensor([len(x) for x in keys]),
        without_gradient("building an octree", pad(leaves, (0, 0, 0, len(points) - len(leaves))), points),
        owners.clone(),
    )


@operator(
    "octree_level(Tensor occupied, Tensor? parents, int batch_size, int depth, int full_depth, bool nempty) -> "
    "(Tensor, Tensor, Tensor)"
)
def octree_level(
    occupied: Tensor, parents: Optional, batch_size: int, depth: int, full_depth: int, nempty: bool
) -> tuple[Tensor, ...]:
    device, deepest = occupied.get_device(), constants.SPARSE_OCTREE_MAX_DEPTH
    keys = [occupied if level == depth else parents if level == depth - 1 else None for level in range(deepest + 1)]
    (tree,) = tree_from_keys(
        device, keys=keys, device=device, depth=deepest, full_depth=full_depth, batch_size=batch_size, tree=True
    )
    return tuple(x.clone() for x in level_rows(tree, device, depth, nempty))
