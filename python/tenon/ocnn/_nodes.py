"""The nodes behind Tenon's octree, and its lists by depth.

They are apart from ``Octree``, so that a tree of either package's class can adopt another's ``__dict__``.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenon._native import constants
from tenon._ops import sites, sparse


class Tree(NamedTuple):
    handle: sites.Handle
    device: int
    batch_size: int
    sources: dict[tuple[int, bool], list[Tensor]]
    """For one of ocnn's: a copy of what each level was made from."""


def tree_from_keys(device: int, batch_size: int, **fields: Any) -> Tree:
    handle = sites.tree_from_keys(device, device=device, batch_size=batch_size, tree=True, **fields)[0]
    return Tree(handle, device, batch_size, {})


class Nodes:
    """Never changed: growing a tree makes new ones. ``occupied`` is each depth's non-empty keys, or None."""

    def __init__(
        self, occupied: Sequence[Tensor | None], full_depth: int, batch_size: int, tree: Tree | None = None
    ) -> None:
        self._keys, self.full_depth, self.batch_size, self._tree = list(occupied), full_depth, batch_size, tree
        self.depth, self._built_whole = len(occupied) - 1, tree is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Nodes, (self.occupied(), self.full_depth, self.batch_size)

    def has(self, depth: int) -> bool:
        return self._built_whole or self._keys[depth] is not None

    def occupied(self) -> list[Tensor | None]:
        if not self._built_whole:
            return [keys if keys is None else keys.clone() for keys in self._keys]
        tree = self.tree()
        return [
            sites.tree_level(tree.device, tree=tree.handle, depth=depth, occupied=True)[0].clone()
            for depth in range(self.depth + 1)
        ]

    def tree(self) -> Tree:
        if self._tree is None:
            if (keys := next((keys for keys in self._keys if keys is not None), None)) is None:
                raise ValueError("the octree has not been built")
            shape = {"depth": self.depth, "full_depth": self.full_depth, "flags": constants.SPARSE_SOUND}
            self._tree = tree_from_keys(keys.get_device(), self.batch_size, keys=self._keys, **shape)
        return self._tree

    def keys(self, depth: int) -> Tensor:
        return sites.level_rows(self.tree().handle, self.tree().device, depth, False)[1].clone()

    def children(self, depth: int) -> Tensor:
        return sites.level_rows(self.tree().handle, self.tree().device, depth, False)[2].clone()

    def neighs(self, depth: int) -> Tensor:
        tree = self.tree()
        (found,) = sites.tree_map(tree.device, tree=tree.handle, depth=depth, kernel=(3, 3, 3), stride=1, map=True)
        return sparse.neighbors(found[0], found[1], 27).long()


class ByDepth(Sequence[Any]):
    """A read-only list whose entries are made when they are asked for. A depth that is not built has None."""

    def __init__(self, nodes: Nodes, entry: Callable[[Nodes, int], Tensor]) -> None:
        self.nodes, self._entry = nodes, entry

    def __len__(self) -> int:
        return self.nodes.depth + 1

    def __getitem__(self, index: Any) -> Any:
        depth = range(len(self))[index]
        if isinstance(depth, range):
            return [self[each] for each in depth]
        return self._entry(self.nodes, depth) if self.nodes.has(depth) else None

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any = (), named: Any = None) -> Any:
        """For ``torch.cat``, which takes only real lists."""
        return function(*(list(each) if isinstance(each, cls) else each for each in arguments), **(named or {}))


def own_nodes(octree: Any) -> Nodes | None:
    """None for ocnn's tree, and for one whose keys or children a program has replaced."""
    keys, children = octree.keys, octree.children
    is_own = isinstance(keys, ByDepth) and isinstance(children, ByDepth) and keys.nodes is children.nodes
    return keys.nodes if is_own else None


def all_keys(depth: int, batch_size: int, device: torch.device) -> Tensor:
    return (torch.arange(batch_size, device=device)[:, None] << 48 | torch.arange(8**depth, device=device)).flatten()


def child_keys(keys: Tensor) -> Tensor:
    samples = keys >> 48 << 48
    return ((samples | (keys - samples) << 3)[:, None] | torch.arange(8, device=keys.device)).flatten()


def keys_of(cells: Tensor, depth: int) -> Tensor:
    """From (x, y, z, batch); -1 for a cell outside the cube."""
    cells, bits = cells.long(), torch.arange(depth, device=cells.device)[:, None]
    places = 3 * bits + torch.tensor([2, 1, 0], device=cells.device)
    keys = ((cells[:, None, :3] >> bits & 1) << places).sum((1, 2)) | cells[:, 3] << 48
    return keys.where((cells[:, :3] >> depth == 0).all(1), -1)
