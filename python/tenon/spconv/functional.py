"""Functions of several sparse tensors."""

from collections.abc import Sequence

import torch

from tenon._host import outside_graphs
from tenon.spconv._maps import distinct_rows, summed
from tenon.spconv.core import SparseConvTensor


def expect_same_grid(tensors: Sequence[SparseConvTensor]) -> None:
    """Raises ValueError unless their shapes and batch sizes agree."""
    grids = [f"{x.batch_size} of {list(x.spatial_shape)}" for x in tensors]
    if len(set(grids)) != 1:
        raise ValueError(f"the tensors must have the same sites or grid, but their grids are {grids}")


@outside_graphs
def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """The sum on all their sites, in ascending order; if one tensor has them all, in its order and with its keys."""
    expect_same_grid(tensors)
    largest, *others = sorted(tensors, key=lambda x: -len(x.features))
    indices, owners = distinct_rows(torch.cat([x._level.peek() for x in (largest, *others)]))
    features = summed(torch.cat([x.features for x in (largest, *others)]), owners, len(indices))
    own = owners[: len(largest.features)]
    if len(indices) == len(own) == len(own.unique()):
        return largest.replace_feature(features.index_select(0, own))
    return SparseConvTensor(features, indices, largest.spatial_shape, largest.batch_size)


sparse_add_hash_based = sparse_add
