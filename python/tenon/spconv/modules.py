"""Containers and small modules."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from tenon.spconv.core import SparseConvTensor
from tenon.spconv.functional import expect_same_grid, sparse_add


class SparseModule(nn.Module):
    """A module to which ``SparseSequential`` passes the sparse tensor, rather than its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class SparseSequential(SparseModule):
    """Like ``nn.Sequential``, applying ordinary modules to the features."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], OrderedDict) else enumerate(args)
        for name, module in [*named, *kwargs.items()]:
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> "SparseSequential":
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise ValueError(f"there is already a module named '{name}'")
        self.add_module(name, module)
        return self

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> Any:
        return list(self._modules.values())[index]

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            if module is None:
                continue
            if isinstance(input, SparseConvTensor) and not isinstance(module, SparseModule):
                input = input.replace_feature(module(input.features))
            else:
                input = module(input)
        return input


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


class AddTable(SparseModule):
    """Adds tensors that have the same sites."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        expect_same_grid(input)
        return sum(input[1:], input[0])


class AddTableMisaligned(SparseModule):
    """Adds tensors that have any sites on one grid."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class JoinTable(SparseModule):
    """Concatenates the channels of tensors that have the same sites."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        expect_same_grid(input)
        return input[0].replace_feature(torch.cat([input[0]._rows_of(x) for x in input], 1))


class ConcatTable(SparseSequential):
    """Applies each of its modules to the same input."""

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        forward = super().forward
        return input.replace_feature(forward(input.features)) if isinstance(input, SparseConvTensor) else forward(input)


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    """``nn.SyncBatchNorm`` on a sparse tensor's features."""


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    """``nn.BatchNorm1d`` on a sparse tensor's features."""


def _keep_sparse(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """``convert_sync_batchnorm`` puts a plain norm, which cannot take a sparse tensor, in the place of any other."""
    old = parent._modules.get(name)
    if isinstance(old, SparseBatchNorm | SparseSyncBatchNorm) and type(new) is nn.SyncBatchNorm:
        new.__class__ = SparseSyncBatchNorm


nn.modules.module.register_module_module_registration_hook(_keep_sparse)


class SparseReLU(_OnFeatures, nn.ReLU):
    """ReLU on a sparse tensor's features."""


Identity = SparseIdentity = nn.Identity


def is_spconv_module(module: nn.Module) -> bool:
    """Whether it takes the sparse tensor, rather than its features."""
    return isinstance(module, SparseModule | _OnFeatures)
