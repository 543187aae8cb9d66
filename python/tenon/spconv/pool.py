"""The pooling modules."""

from typing import Any

from torch import Tensor

from tenon._host import outside_graphs
from tenon._ops import at_sites, sparse
from tenon.spconv._maps import Kind, Sizes, Window, per_axis
from tenon.spconv.core import ConvAlgo, SparseConvTensor
from tenon.spconv.modules import SparseModule


class _Pool(SparseModule):
    _axes: int
    _reduction: str
    _activation = "none"
    subm = False

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.ndim, self.indice_key = self._axes, indice_key
        self.kernel_size = per_axis(self.ndim, "kernel_size", kernel_size)
        self.stride = per_axis(self.ndim, "stride", kernel_size if stride is None else stride)
        self.padding, self.dilation = per_axis(self.ndim, "padding", padding), per_axis(self.ndim, "dilation", dilation)

    def _window(self) -> Window:
        kind = Kind.SUBMANIFOLD if self.subm else Kind.REGULAR
        return Window(kind, self.kernel_size, self.stride, self.padding, self.dilation, [0] * self.ndim)

    @outside_graphs
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        return input._through(
            self._window(),
            self.indice_key,
            lambda features, _, map, descriptor: sparse.pool(
                features, map, descriptor, self._reduction, self._activation
            ),
        )

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        state_dict.pop(prefix + "max_num_voxels_during_training", None)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in ("kernel_size", "stride", "padding", "dilation"))


class _MaxPool(_Pool):
    """As in spconv, the maximum starts from zero, so no result is negative."""

    _reduction, _activation = "max", "relu"


class _AvgPool(_Pool):
    """Divides by the number of active inputs."""

    _reduction = "mean"


class _GlobalPool(SparseModule):
    _reduction: str

    @outside_graphs
    def forward(self, input: SparseConvTensor) -> Tensor:
        """[batch_size, C], with zeros for an empty sample."""
        return at_sites.global_pool(
            input.features, input._level.peek(), input.batch_size, input.spatial_shape, self._reduction
        )


class SparseGlobalMaxPool(_GlobalPool):
    _reduction = "max"


class SparseGlobalAvgPool(_GlobalPool):
    _reduction = "mean"


class SparseMaxPool1d(_MaxPool):
    _axes = 1


class SparseMaxPool2d(_MaxPool):
    _axes = 2


class SparseMaxPool3d(_MaxPool):
    _axes = 3


class SparseMaxPool4d(_MaxPool):
    _axes = 4


class SparseAvgPool1d(_AvgPool):
    _axes = 1


class SparseAvgPool2d(_AvgPool):
    _axes = 2


class SparseAvgPool3d(_AvgPool):
    _axes = 3


class SparseAvgPool4d(_AvgPool):
    _axes = 4
