"""Tenon's own octree, with ocnn's keys, row order and input features."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenon._autograd import without_gradient
from tenon._native import constants
from tenon._ops import sites, sparse
from tenon.ocnn._maps import Tree, copy_rows, kernel_map, kernel_of, level_rows, longest_side, tree_from_keys


class Points(NamedTuple):
    """What ``Octree.build_octree`` reads; ocnn's ``Points`` serves too."""

    points: Tensor
    normals: Tensor | None = None
    features: Tensor | None = None
    labels: Tensor | None = None
    batch_id: Tensor | None = None
    batch_size: int = 1


class Rows(NamedTuple):
    coordinates: Tensor
    """int32 (batch, x, y, z)."""
    keys: Tensor
    children: Tensor


class _ByDepth(Sequence[Tensor]):
    """A read-only list whose entries are made when they are asked for."""

    def __init__(self, count: int, entry: Callable[[int], Tensor]) -> None:
        self._depths, self._entry = range(count), entry

    def __len__(self) -> int:
        return len(self._depths)

    def __getitem__(self, index: Any) -> Any:
        return (
            [*map(self._entry, self._depths[index])] if isinstance(index, slice) else self._entry(self._depths[index])
        )


class Octree:
    """Built from a whole batch at once, on the points' device. Levels and maps are made at first use.

    Its nodes are Tenon's own: keys, children and neighbours are copies, and only ``build_octree`` changes them.
    """

    def __init__(
        self, depth: int, full_depth: int = 2, batch_size: int = 1, device: torch.device | str = "cpu"
    ) -> None:
        if not 0 <= full_depth <= depth <= 16:
            raise ValueError(
                f"depth is {depth} and full_depth {full_depth}; they must be 0 <= full_depth <= depth <= 16"
            )
        self.depth, self.full_depth, self.batch_size, self.device = depth, full_depth, batch_size, torch.device(device)
        # Those of a tree that was loaded or moved, until it is used.
        self._keys: list[Tensor | None] = [None] * (depth + 1)
        # Only the last depth has these, as in ocnn.
        self.points, self.normals, self.features = (list(self._keys) for _ in range(3))
        self.nnum = self.nnum_nempty = torch.zeros(depth + 1, dtype=torch.long)
        self._tree: Tree | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_keys", "_tree")} | {
            "occupied": self.occupied
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 also stored a cache."""
        vars(self).update({name: value for name, value in state.items() if name not in ("occupied", "_rows")})
        self._keys, self._tree = state["occupied"], None

    def _built(self) -> Tree:
        if self._tree is None:
            if self._keys[0] is None:
                raise ValueError("the octree has not been built")
            fields = {
                "keys": self._keys,
                "depth": len(self._keys) - 1,
                "full_depth": self.full_depth,
                "flags": constants.SPARSE_SOUND,
            }
            self._tree = tree_from_keys(self._keys[0].get_device(), self.batch_size, **fields)
        return self._tree

    @property
    def occupied(self) -> list[Tensor | None]:
        """The non-empty keys of each depth."""
        if (tree := self._tree) is None:
            return [keys if keys is None else keys.clone() for keys in self._keys]
        return [
            sites.tree_level(tree.device, tree=tree.handle, depth=depth, occupied=True)[0].clone()
            for depth in range(len(self._keys))
        ]

    def build_octree(self, point_cloud: Any, bbmin: Tensor | float = -1.0, bbmax: Tensor | float = 1.0) -> Tensor:
        """From positions in the cube that starts at ``bbmin`` and just reaches ``bbmax``. Returns each point's leaf."""
        parts = [part for part in (point_cloud.points, point_cloud.normals, point_cloud.features) if part is not None]
        if point_cloud.batch_size != self.batch_size or parts[0].shape[1:] != (3,):
            raise ValueError(
                f"the points are {list(parts[0].shape)} in {point_cloud.batch_size} samples; "
                f"they must be [N, 3] in {self.batch_size}"
            )
        if self.batch_size > 1 and point_cloud.batch_id is None:
            raise ValueError(f"the points have no batch_id, which a batch of {self.batch_size} needs")
        dtype = torch.promote_types(parts[0].dtype, torch.float32)
        if isinstance(bbmin, Tensor) or isinstance(bbmax, Tensor) or (bbmin, bbmax) != (-1, 1):
            # Cells are found with ocnn's rounding, and float64 carries them unchanged to the cube from -1 to 1.
            cells = (parts[0] - bbmin) * (2**self.depth / longest_side(bbmin, bbmax))
            parts[0] = cells.double() * 2.0 ** (1 - self.depth) - 1
        samples = None if self.batch_size == 1 else point_cloud.batch_id.reshape(-1).int()
        columns = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        device, shape = (
            columns.get_device(),
            {"depth": self.depth, "full_depth": self.full_depth, "batch_size": self.batch_size},
        )
        tree, counts, leaves, point_leaves = sites.build_tree(
            device,
            points=columns,
            batch_indices=samples,
            **shape,
            tree=True,
            counts=True,
            leaves=True,
            point_leaves=True,
        )
        counts, leaves = (
            list(counts[: self.depth + 1]),
            without_gradient("building an octree", leaves.to(dtype, copy=True), columns),
        )
        means = iter(leaves.split([part.shape[1] for part in parts], 1))
        self.device, self._tree = columns.device, Tree(tree, device, self.batch_size, {})
        empty: list[Tensor | None] = [None] * (self.depth + 1)
        self._keys, self.points, self.normals, self.features = (empty.copy() for _ in range(4))
        self.points[-1] = next(means)
        self.normals[-1] = None if point_cloud.normals is None else torch.nn.functional.normalize(next(means))
        self.features[-1] = None if point_cloud.features is None else next(means)
        cells = [self.batch_size * 8**depth for depth in range(self.full_depth + 1)]
        self.nnum = torch.tensor(cells + [8 * count for count in counts[self.full_depth : -1]])
        self.nnum_nempty = torch.tensor(cells[:-1] + counts[self.full_depth :])
        result: Tensor = point_leaves.long()
        return result

    def rows(self, depth: int, nempty: bool = False) -> Rows:
        return Rows(*(x.clone() for x in level_rows(self, depth, nempty)))

    @property
    def keys(self) -> Sequence[Tensor]:
        return _ByDepth(self.depth + 1, self.key)

    @property
    def children(self) -> Sequence[Tensor]:
        return _ByDepth(self.depth + 1, lambda depth: level_rows(self, depth, False)[2].clone())

    @property
    def neighs(self) -> Sequence[Tensor]:
        return _ByDepth(self.depth + 1, self.get_neigh)

    def key(self, depth: int, nempty: bool = False) -> Tensor:
        return level_rows(self, depth, nempty)[1].clone()

    def xyzb(self, depth: int, nempty: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        batch, x, y, z = level_rows(self, depth, nempty)[0].long().unbind(1)
        return x, y, z, batch

    def batch_id(self, depth: int, nempty: bool = False) -> Tensor:
        return level_rows(self, depth, nempty)[0][:, 0].long()

    def nempty_mask(self, depth: int) -> Tensor:
        return level_rows(self, depth, False)[2] >= 0

    def nempty_index(self, depth: int) -> Tensor:
        return self.nempty_mask(depth).nonzero()[:, 0]

    def construct_all_neigh(self, nempty: bool = False) -> None:
        """Makes each depth's '333' map now rather than at its first use."""
        # The largest first, so that a GPU works on them while the rest are queued.
        for depth in range(self.depth, 0, -1):
            kernel_map(self, depth, (3, 3, 3), 1, nempty)

    def get_neigh(self, depth: int, kernel: str = "333", stride: int = 1, nempty: bool = False) -> Tensor:
        extents = kernel_of(kernel, stride)
        return sparse.neighbors(*kernel_map(self, depth, extents, stride, nempty), math.prod(extents)).long()

    def get_input_feature(self, feature: str, nempty: bool = False) -> Tensor:
        """Those of N (normal), D (offset along it), L (position in the cell), P (position) and F, in that order."""

        def of_leaves(name: str) -> Tensor:
            values: Tensor | None = getattr(self, name)[self.depth]
            if values is None:
                raise ValueError(f"the input feature '{feature}' needs an octree that was built with {name}")
            return values

        parts: dict[str, Callable[[], Tensor]] = {
            "N": lambda: of_leaves("normals"),
            "D": lambda: ((of_leaves("points").frac() - 0.5) * of_leaves("normals")).sum(1, keepdim=True),
            "L": lambda: of_leaves("points").frac() - 0.5,
            "P": lambda: of_leaves("points") * 2.0 ** (1 - self.depth) - 1,
            "F": lambda: of_leaves("features"),
        }
        if not feature or not set(feature.upper()) <= parts.keys():
            raise ValueError(f"the input feature is '{feature}'; it must be some of {''.join(parts)}")
        result = torch.cat([part() for letter, part in parts.items() if letter in feature.upper()], 1)
        return result if nempty else copy_rows(result, self, self.depth, from_nempty=True)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Octree":
        moved = copy.copy(self)
        moved.device = torch.device(device)
        for name in ("_keys", "points", "normals", "features"):
            setattr(
                moved, name, [x if x is None else x.to(device, non_blocking=non_blocking) for x in getattr(moved, name)]
            )
        return moved

    def cuda(self, non_blocking: bool = False) -> "Octree":
        return self.to("cuda", non_blocking)

    def cpu(self) -> "Octree":
        return self.to("cpu")
