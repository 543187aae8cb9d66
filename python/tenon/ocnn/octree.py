"""Tenon's own octree, with ocnn's keys, row order and input features."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenon._autograd import without_gradient
from tenon._host import outside_graphs
from tenon._ops import sites, sparse
from tenon.ocnn._maps import copy_rows, kernel_map, kernel_of, level_rows, longest_side
from tenon.ocnn._nodes import ByDepth, Nodes, Tree, all_keys, child_keys, keys_of, own_nodes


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


class Octree:
    """Built from a whole batch at once, on the points' device. Levels and maps are made at first use.

    Its nodes are Tenon's own: keys, children and neighbours are copies, and only its own methods change them.
    """

    start_depth = 0

    def __init__(
        self,
        depth: int,
        full_depth: int = 2,
        batch_size: int = 1,
        device: torch.device | str = "cpu",
        start_depth: int = 0,
    ) -> None:
        if start_depth != 0:
            raise ValueError(f"start_depth is {start_depth}; this octree starts at 0, but the layers take ocnn's too")
        if not 0 <= full_depth <= depth <= 16:
            raise ValueError(
                f"depth is {depth} and full_depth {full_depth}; they must be 0 <= full_depth <= depth <= 16"
            )
        self.depth, self.full_depth, self.batch_size, self.device = depth, full_depth, batch_size, torch.device(device)
        self.reset()

    def reset(self) -> None:
        """Forgets every node."""
        empty: list[Any] = [None] * (self.depth + 1)
        # Only the last depth has these, as in ocnn.
        self.points, self.normals, self.features = (empty.copy() for _ in range(3))
        self.nnum, self.nnum_nempty = (torch.zeros(self.depth + 1, dtype=torch.long) for _ in range(2))
        self._take(Nodes(empty, self.full_depth, self.batch_size))

    def _take(self, nodes: Nodes) -> None:
        self.keys, self.children, self.neighs = (
            ByDepth(nodes, entry) for entry in (Nodes.keys, Nodes.children, Nodes.neighs)
        )

    def _occupy(self, occupied: Sequence[Tensor | None]) -> None:
        """Gives the first depths these non-empty keys, and leaves the deeper ones unbuilt."""
        occupied = [*occupied, *[None] * (self.depth + 1 - len(occupied))]
        self._take(Nodes(occupied, self.full_depth, self.batch_size))
        self._count([0 if keys is None else len(keys) for keys in occupied], [keys is not None for keys in occupied])

    def _change(self, occupied: Sequence[Tensor | None]) -> None:
        """Unless the tree starts with these nodes already, the deeper ones and the leaves' values no longer fit."""
        before = self.occupied
        if not all(
            old is not None and new is not None and (depth < self.full_depth or torch.equal(new, old))
            for depth, (new, old) in enumerate(zip(occupied, before, strict=False))
        ):
            self.points[-1] = self.normals[-1] = self.features[-1] = None
            self._occupy(occupied)

    def _count(self, occupied: list[int], built: Sequence[bool]) -> None:
        cells = [self.batch_size * 8**depth for depth in range(self.full_depth + 1)]
        self.nnum = torch.tensor(cells + [8 * count for count in occupied[self.full_depth : -1]]) * torch.tensor(built)
        self.nnum_nempty = torch.tensor(cells[:-1] + occupied[self.full_depth :]) * torch.tensor(built)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 stored the occupied keys themselves, and a cache."""
        vars(self).update({name: value for name, value in state.items() if name not in ("occupied", "_rows")})
        if "occupied" in state:
            self._take(Nodes(state["occupied"], self.full_depth, self.batch_size))

    @property
    def occupied(self) -> list[Tensor | None]:
        """The non-empty keys of each depth."""
        if (nodes := own_nodes(self)) is not None:
            return nodes.occupied()
        return [
            keys if keys is None else keys[children >= 0]
            for keys, children in zip(self.keys, self.children, strict=True)
        ]

    @outside_graphs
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
        self.device = columns.device
        empty: list[Any] = [None] * (self.depth + 1)
        self._take(Nodes(empty, self.full_depth, self.batch_size, Tree(tree, device, self.batch_size, {})))
        self._count(counts, [True] * len(counts))
        self.points, self.normals, self.features = (empty.copy() for _ in range(3))
        self.points[-1] = next(means)
        if point_cloud.normals is not None:
            normals = next(means)
            if not normals.is_cuda:
                # Summed with ocnn's rounding, which a GPU's atomic additions would not repeat.
                summed = torch.zeros_like(normals).index_add_(0, point_leaves, point_cloud.normals.detach().to(dtype))
                normals = without_gradient("building an octree", summed, columns)
            self.normals[-1] = torch.nn.functional.normalize(normals)
        self.features[-1] = None if point_cloud.features is None else next(means)
        result: Tensor = point_leaves.long()
        return result

    def rows(self, depth: int, nempty: bool = False) -> Rows:
        return Rows(*(x.clone() for x in level_rows(self, depth, nempty)))

    def octree_grow_full(self, depth: int, update_neigh: bool = True) -> None:
        """Fills every cell down to ``depth``, which is at most ``full_depth``."""
        if not 0 <= depth <= self.full_depth:
            raise ValueError(f"depth is {depth}; only those from 0 to full_depth, {self.full_depth}, can be full")
        self._change([all_keys(each, self.batch_size, self.device) for each in range(depth + 1)])

    def octree_split(self, split: Tensor, depth: int) -> None:
        """Makes a depth's nodes non-empty where ``split`` is not 0, or its first node if that is nowhere."""
        keys, chosen = self.key(depth), split.flatten() != 0
        if len(chosen) != len(keys) or (depth < self.full_depth and not chosen.all()):
            raise ValueError(
                f"split is {list(split.shape)}; depth {depth} has {len(keys)} nodes, and above full_depth all are split"
            )
        self._change([*self.occupied[:depth], keys[chosen] if chosen.any() else keys[:1]])

    def octree_grow(self, depth: int, update_neigh: bool = True) -> None:
        """Gives the non-empty nodes above ``depth`` their children. ``depth`` may be one past the tree's own."""
        if not 0 < depth <= min(self.depth + 1, 16):
            raise ValueError(f"depth is {depth}; this octree can grow to 1 to {min(self.depth + 1, 16)}")
        occupied = [*self.occupied[:depth], child_keys(self.key(depth - 1, True))]
        if depth > self.depth:
            self.depth = depth
            self.points, self.normals, self.features = ([*x, None] for x in (self.points, self.normals, self.features))
            self._occupy(occupied)
        else:
            self._change(occupied)

    def merge_octrees(self, octrees: Sequence[Any]) -> "Octree":
        """Becomes the batch of these trees, which have one sample each."""
        if not octrees or any(
            (x.depth, x.full_depth, x.batch_size) != (self.depth, self.full_depth, 1) for x in octrees
        ):
            raise ValueError(
                f"the octrees must each be one sample, of depth {self.depth} and full_depth {self.full_depth}"
            )
        self.batch_size, self.device = len(octrees), torch.device(octrees[0].device)
        self._occupy(
            [
                torch.cat([x.key(depth, True) | sample << 48 for sample, x in enumerate(octrees)])
                for depth in range(self.depth + 1)
            ]
        )
        for name in ("points", "normals", "features"):
            parts = [getattr(x, name)[-1] for x in octrees]
            setattr(self, name, [None] * self.depth + [None if all(x is None for x in parts) else torch.cat(parts)])
        return self

    @classmethod
    def init_like(cls, octree: Any, device: torch.device | str | None = None) -> "Octree":
        """An empty tree with another's settings."""
        return cls(octree.depth, octree.full_depth, octree.batch_size, device or octree.device)

    @classmethod
    def init_octree(
        cls,
        depth: int,
        full_depth: int = 2,
        batch_size: int = 1,
        device: torch.device | str = "cpu",
        start_depth: int = 0,
    ) -> "Octree":
        """A tree that is full down to ``full_depth``, for a decoder to grow."""
        octree = cls(depth, full_depth, batch_size, device, start_depth)
        octree.octree_grow_full(full_depth)
        return octree

    def _per_sample(self, nempty: bool) -> Tensor:
        counts = torch.zeros(self.depth + 1, self.batch_size, dtype=torch.long)
        for depth in self.nnum.nonzero()[:, 0].tolist():
            counts[depth] = self.batch_id(depth, nempty).bincount(minlength=self.batch_size)
        return counts

    @property
    def batch_nnum(self) -> Tensor:
        """The stored nodes, as [depth + 1, batch_size]."""
        return self._per_sample(False)

    @property
    def batch_nnum_nempty(self) -> Tensor:
        """The same of the non-empty ones."""
        return self._per_sample(True)

    def search_key(self, query: Tensor, depth: int, nempty: bool = False) -> Tensor:
        """Each key's row, or -1."""
        keys = level_rows(self, depth, nempty)[1]
        rows = torch.searchsorted(keys, query)
        return rows.where(torch.nn.functional.pad(keys, (0, 1), value=-1)[rows] == query, -1).where(query >= 0, -1)

    def search_xyzb(self, query: Tensor, depth: int, nempty: bool = False) -> Tensor:
        """The same for cells [N, 4], as (x, y, z, batch)."""
        return self.search_key(keys_of(query, depth), depth, nempty)

    def to_points(self, rescale: bool = True) -> Points:
        """The leaves' mean points or else their centres, from -1 to 1 or in cells."""
        cells, points = level_rows(self, self.depth, True)[0], self.points[self.depth]
        points = cells[:, 1:] + 0.5 if points is None else points
        points = points * 2.0 ** (1 - self.depth) - 1 if rescale else points
        return Points(
            points, self.normals[self.depth], self.features[self.depth], None, cells[:, 0].long(), self.batch_size
        )

    def key(self, depth: int, nempty: bool = False) -> Tensor:
        return level_rows(self, depth, nempty)[1].clone()

    def xyzb(self, depth: int, nempty: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        batch, x, y, z = level_rows(self, depth, nempty)[0].long().unbind(1)
        return x, y, z, batch

    def batch_id(self, depth: int, nempty: bool = False) -> Tensor:
        return level_rows(self, depth, nempty)[0][:, 0].long()

    def nempty_mask(self, depth: int, reset: bool = False) -> Tensor:
        return level_rows(self, depth, False)[2] >= 0

    def nempty_index(self, depth: int, reset: bool = False) -> Tensor:
        return self.nempty_mask(depth).nonzero()[:, 0]

    def construct_neigh(self, depth: int) -> None:
        """Makes a depth's '333' map now rather than at its first use."""
        kernel_map(self, depth, (3, 3, 3), 1, False)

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

        def there(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
            return [x if x is None else x.to(device, non_blocking=non_blocking) for x in tensors]

        moved.points, moved.normals, moved.features = map(there, (self.points, self.normals, self.features))
        moved._take(Nodes(there(self.occupied), self.full_depth, self.batch_size))
        return moved

    def cuda(self, non_blocking: bool = False) -> "Octree":
        return self.to("cuda", non_blocking)

    def cpu(self) -> "Octree":
        return self.to("cpu")


def merge_octrees(octrees: Sequence[Any]) -> Octree:
    """One tree for a batch, from trees of one sample each."""
    if not octrees:
        raise ValueError("there are no octrees to merge")
    return Octree.init_like(octrees[0]).merge_octrees(octrees)


init_octree = Octree.init_octree
