"""The sites and kernel maps of an octree, made at first use and kept for as long as it lives."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from tenon._native import ops
from tenon.spconv._maps import KernelMap, Kind, Window, for_keeping, revision

# Tenon's Octree or ocnn's.
AnyOctree = Any
Kernel = tuple[int, ...]


def kernel_of(sizes: Sequence[int] | str, stride: int) -> Kernel:
    """Like ocnn, repeats the last extent."""
    extents = [int(size) for size in sizes]
    if not 1 <= len(extents) <= 3 or not all(1 <= extent <= 3 for extent in extents):
        raise ValueError(f"kernel_size is {sizes}; it must be one to three extents from 1 to 3")
    if isinstance(stride, bool):
        raise ValueError(f"stride is {stride}; pass nempty by name, or use tenon.ocnn.dwconv, which has no stride")
    if stride not in (1, 2):
        raise ValueError(f"stride is {stride}; it must be 1 or 2")
    return (*extents, *extents[-1:] * (3 - len(extents)))


def longest_side(bbmin: Tensor | float, bbmax: Tensor | float) -> float:
    size = bbmax - bbmin
    longest = float(size.max() if isinstance(size, Tensor) else size)
    if not longest > 0:
        raise ValueError(f"bbmin is {bbmin} and bbmax {bbmax}; the box must have a positive size")
    return longest


class Level(NamedTuple):
    """The rows of one depth, and the maps that lead to them."""

    coordinates: Tensor
    batch_size: int
    spatial_shape: list[int]
    source: tuple[tuple[Tensor, int], ...]
    """What they were made from. ocnn's decoders grow and split an octree in place."""
    checked: bool
    maps: dict[tuple[int, ...], tuple[Tensor, KernelMap]]

    def sites(self) -> tuple[Tensor, int, list[int]]:
        return self.coordinates, self.batch_size, self.spatial_shape

    def map_from(self, input: "Level", kernel: Kernel, stride: int, transposed: bool = False) -> KernelMap:
        key = (*kernel, stride, transposed, id(input.coordinates))
        if key not in self.maps:
            kind = (
                Kind.TRANSPOSED
                if transposed
                else Kind.SUBMANIFOLD
                if input is self and 2 not in kernel
                else Kind.REGULAR
            )
            window = Window(kind, list(kernel), [stride] * 3, [int(size == 3) for size in kernel], [1] * 3, [0] * 3)
            target = None if kind == Kind.SUBMANIFOLD else self.coordinates
            built = for_keeping(
                ops.sparse_map.default,
                *input.sites(),
                window.flat(),
                target,
                self.spatial_shape,
                not self.checked,
                input is self,
            )
            # Holding the input's coordinates keeps their id from being used again.
            self.maps[key] = input.coordinates, built
        return self.maps[key][1]


_LEVELS: WeakKeyDictionary[AnyOctree, dict[tuple[int, bool], Level]] = WeakKeyDictionary()


def level(octree: AnyOctree, depth: int, nempty: bool) -> Level:
    if not 0 <= depth <= octree.depth:
        raise ValueError(f"depth is {depth}; this octree has depths 0 to {octree.depth}")
    own = hasattr(octree, "occupied")
    source = (octree.occupied[depth],) if own else (octree.keys[depth], octree.children[depth])[: 1 + nempty]
    if source[0] is None:
        raise ValueError(f"the octree has not been built at depth {depth}")
    levels = _LEVELS.setdefault(octree, {})
    known = levels.get((depth, nempty))
    if known and all(
        now is then and revision(now) == version for now, (then, version) in zip(source, known.source, strict=True)
    ):
        return known
    if own:
        coordinates = octree.rows(depth, nempty).coordinates
    else:
        keys = source[0][source[1] >= 0] if nempty else source[0]
        coordinates = for_keeping(ops.octree_level, keys, None, octree.batch_size, depth, 0, True)[0]
    versions = tuple((tensor, revision(tensor)) for tensor in source)
    levels[depth, nempty] = Level(coordinates, octree.batch_size, [1 << depth] * 3, versions, own, {})
    return levels[depth, nempty]


def kernel_map(
    octree: AnyOctree, depth: int, kernel: Kernel, stride: int, nempty: bool, transposed: bool = False
) -> KernelMap:
    """From ``depth`` to itself, or at stride 2 to its non-empty parents; ``transposed`` reverses that."""
    fine = level(octree, depth, nempty)
    coarse = fine if stride == 1 else level(octree, depth - 1, True)
    return fine.map_from(coarse, kernel, stride, True) if transposed else coarse.map_from(fine, kernel, stride)


def copy_rows(data: Tensor, octree: AnyOctree, depth: int, from_nempty: bool) -> Tensor:
    """Between the non-empty rows and the stored ones."""
    same_cells = level(octree, depth, not from_nempty).map_from(level(octree, depth, from_nempty), (1, 1, 1), 1)
    result: Tensor = ops.sparse_pool(data, *same_cells, "sum", "none")
    return result
