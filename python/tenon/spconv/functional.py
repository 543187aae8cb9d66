"""Functions of several sparse tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tenon._host import outside_graphs
from tenon.spconv.core import SparseConvTensor


def expect_same_grid(tensors: Sequence[SparseConvTensor]) -> None:
    """Raises ValueError unless their shapes and batch sizes agree."""
    grids = [f"{x.batch_size} of {list(x.spatial_shape)}" for x in tensors]
    if len(set(grids)) != 1:
        raise ValueError(f"the tensors must have the same sites or grid, but their grids are {grids}")


def _distinct_rows(indices: Tensor) -> tuple[Tensor, Tensor]:
    """In ascending order, and each row's place among them. ``torch.unique`` is many times slower along an axis."""
    order = torch.arange(len(indices), device=indices.device)
    for column in reversed(indices.unbind(1)):
        order = order[column[order].argsort(stable=True)]
    rows = indices[order]
    is_first = (rows != rows.roll(1, 0)).any(1)
    is_first[:1] = True
    return rows[is_first], torch.empty_like(order).scatter_(0, order, is_first.cumsum(0) - 1)


def _summed(features: Tensor, owners: Tensor, count: int) -> Tensor:
    wide = features.to(torch.promote_types(features.dtype, torch.float32))
    return wide.new_zeros(count, *features.shape[1:]).index_add(0, owners, wide).to(features.dtype)


@outside_graphs
def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """The sum on all their sites, in ascending order; if one tensor has them all, in its order and with its keys."""
    expect_same_grid(tensors)
    largest, *others = sorted(tensors, key=lambda x: -len(x.features))
    indices, owners = _distinct_rows(torch.cat([x._level.peek() for x in (largest, *others)]))
    features = _summed(torch.cat([x.features for x in (largest, *others)]), owners, len(indices))
    own = owners[: len(largest.features)]
    if len(indices) == len(own) == len(own.unique()):
        return largest.replace_feature(features.index_select(0, own))
    return SparseConvTensor(features, indices, largest.spatial_shape, largest.batch_size)


sparse_add_hash_based = sparse_add
