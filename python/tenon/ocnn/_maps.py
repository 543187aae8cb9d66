"""The library's tree behind an octree, which keeps its sites and kernel maps."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tenon._native import constants
from tenon._ops import sites, sparse
from tenon.errors import Error
from tenon.ocnn._nodes import Tree, own_nodes, tree_from_keys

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


def layer_kernel(layer: Any) -> Kernel:
    """ocnn's layers keep it twice, and its methods differ in which one they read."""
    kernel = kernel_of(layer.kernel_size, layer.stride)
    if getattr(layer, "kernel", None) not in (None, "".join(map(str, kernel))):
        raise ValueError(f"kernel is '{layer.kernel}' but kernel_size is {layer.kernel_size}; assign both")
    return kernel


def longest_side(bbmin: Tensor | float, bbmax: Tensor | float) -> float:
    size = bbmax - bbmin
    longest = float(size.max() if isinstance(size, Tensor) else size)
    if not longest > 0:
        raise ValueError(f"bbmin is {bbmin} and bbmax {bbmax}; the box must have a positive size")
    return longest


_TWINS: WeakKeyDictionary[AnyOctree, Tree] = WeakKeyDictionary()


def _twin_of(octree: AnyOctree, depth: int, nempty: bool) -> Tree:
    """ocnn's decoders grow and split an octree in place, and only its contents can prove that they have not."""
    source = [octree.keys[depth], octree.children[depth]][: 1 + nempty]
    if any(tensor is None for tensor in source):
        raise ValueError(f"the octree has not been built at depth {depth}")
    device, tree = source[0].get_device(), _TWINS.get(octree)
    if device >= 0 and torch.cuda.is_current_stream_capturing():
        raise Error("a CUDA graph cannot follow the changes of ocnn's Octree; build a tenon.ocnn.Octree")
    if tree is None or (tree.device, tree.batch_size) != (device, octree.batch_size):
        tree = _TWINS[octree] = tree_from_keys(device, octree.batch_size, depth=constants.SPARSE_OCTREE_MAX_DEPTH)
    known = tree.sources.get((depth, nempty))
    if known is None or not all(map(torch.equal, source, known)):
        copies, keys = [tensor.clone() for tensor in source], source[0][source[1] >= 0] if nempty else source[0]
        sites.set_tree_rows(
            device, tree=tree.handle, keys=keys, depth=depth, flags=constants.SPARSE_OCTREE_NEMPTY * nempty
        )
        tree.sources[depth, nempty] = copies
    return tree


def _tree_with(octree: AnyOctree, *levels: tuple[int, bool]) -> Tree:
    """The tree, once each of these depths and kinds of row is up to date."""
    for depth, nempty in levels:
        if not 0 <= depth <= octree.depth:
            raise ValueError(f"depth is {depth}; this octree has depths 0 to {octree.depth}")
        nodes = own_nodes(octree)
        tree = _twin_of(octree, depth, bool(nempty)) if nodes is None else nodes.tree()
    return tree


def level_rows(octree: AnyOctree, depth: int, nempty: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The coordinates, keys and children, for Tenon to read."""
    tree = _tree_with(octree, (depth, nempty))
    return sites.level_rows(tree.handle, tree.device, depth, bool(nempty))


def level_sites(octree: AnyOctree, depth: int, nempty: bool) -> tuple[Tensor, int, list[int]]:
    return level_rows(octree, depth, nempty)[0], octree.batch_size, [1 << depth] * 3


def _map(tree: Tree, flags: int, transposed: bool, **fields: Any) -> sparse.KernelMap:
    flags |= constants.SPARSE_OCTREE_TRANSPOSED * transposed
    found: sparse.KernelMap = sites.tree_map(tree.device, tree=tree.handle, flags=flags, map=True, **fields)[0]
    return found


def kernel_map(
    octree: AnyOctree, depth: int, kernel: Kernel, stride: int, nempty: bool, transposed: bool = False
) -> sparse.KernelMap:
    """From ``depth`` to itself, or at stride 2 to its non-empty parents; ``transposed`` reverses that."""
    tree = _tree_with(octree, (depth, nempty), *[(depth - 1, True)] * (stride == 2))
    return _map(
        tree, constants.SPARSE_OCTREE_NEMPTY * bool(nempty), transposed, depth=depth, kernel=kernel, stride=stride
    )


def copy_rows(data: Tensor, octree: AnyOctree, depth: int, from_nempty: bool) -> Tensor:
    """Between the non-empty rows and the stored ones."""
    tree = _tree_with(octree, (depth, False), (depth, True))
    return sparse.pool(data, *_map(tree, constants.SPARSE_OCTREE_DEPAD, from_nempty, depth=depth), "sum", "none")
