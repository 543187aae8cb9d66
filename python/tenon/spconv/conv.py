"""The convolution modules."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tenon._bridge import is_plain
from tenon._host import outside_graphs
from tenon._ops import sparse
from tenon.spconv import _checkpoints
from tenon.spconv._maps import Kind, Sizes, Window, per_axis
from tenon.spconv.core import ConvAlgo, SparseConvTensor
from tenon.spconv.modules import SparseModule


class SparseConvolution(SparseModule):
    """Its weight is [Co, *kernel_size, C / groups]. A checkpoint's may be in an older layout.

    ``algo``, ``fp32_accum`` and spconv's other tuning arguments change no result: sums are always float32.
    """

    # mmdetection3d reads this as today's layout.
    _version = 2
    algo: ConvAlgo | None = None
    # spconv's fused activation, which programs also assign: a ``tv.gemm.Activation`` or its name.
    act_type: Any = None
    act_alpha = act_beta = 0.0
    # Why the last checkpoint could not be loaded. A loader that only warns would leave the old weights in use.
    _refusal: str | None = None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Sizes = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        *,
        act_type: Any = None,
        act_alpha: float = 0.0,
        act_beta: float = 0.0,
    ) -> None:
        super().__init__(name)
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups ({groups}) must be positive and divide the {in_channels} and {out_channels} channels"
            )
        self.ndim, self.in_channels, self.out_channels, self.groups = ndim, in_channels, out_channels, groups
        self.kernel_size, self.stride = per_axis(ndim, "kernel_size", kernel_size), per_axis(ndim, "stride", stride)
        self.padding, self.dilation = per_axis(ndim, "padding", padding), per_axis(ndim, "dilation", dilation)
        self.output_padding = per_axis(ndim, "output_padding", output_padding)
        self.subm, self.transposed, self.inverse, self.indice_key = subm, transposed, inverse, indice_key
        self.algo, self.act_type, self.act_alpha, self.act_beta = algo, act_type, act_alpha, act_beta
        self.conv1x1 = math.prod(self.kernel_size) == 1 and (subm or math.prod(self.stride) == 1)
        self.weight: Tensor = nn.Parameter(
            torch.empty(out_channels, *self.kernel_size, in_channels // groups, device=device, dtype=dtype)
        )
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def _holds_a_matrix(self) -> bool:
        """spconv reads the weight of a one-tap layer of stride 1 as a row-major [C, Co] matrix, whatever its shape."""
        return self.conv1x1 and self.groups == 1

    def _weight_by_taps(self) -> Tensor:
        if not self._holds_a_matrix():
            return self.weight
        return self.weight.reshape(*self.kernel_size, self.in_channels, self.out_channels).movedim(-1, 0)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        state_dict.pop(prefix + "max_num_voxels_during_training", None)
        # mmdetection3d gives SparseModule a loader that moves the axes of what is not marked as version 2.
        assume_1x = "_load_from_state_dict" in vars(SparseModule) and metadata.get("version") != 2
        _checkpoints.load(self, state_dict, prefix, {**metadata, "version": 2}, rest, assume_1x)

    def _load_converted(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)

    def _activated(self, features: Tensor) -> Tensor:
        if self.act_type is None or (name := getattr(self.act_type, "name", self.act_type)) == "None_":
            return features
        if name == "LeakyReLU":
            return nn.functional.leaky_relu(features, self.act_alpha)
        if name not in ("ReLU", "Sigmoid"):
            raise ValueError(f"act_type is {self.act_type}; it must be None_, ReLU, Sigmoid or LeakyReLU")
        return features.relu() if name == "ReLU" else features.sigmoid()

    def _is_a_plain_product(self, features: Tensor) -> bool:
        """Whether torch's matrix product serves, which needs no map.

        Its gradients and its half types on the CPU promise less than Tenon's, and it may refuse the deterministic mode.
        """
        return (
            self._holds_a_matrix()
            and not (torch.is_grad_enabled() and (features.requires_grad or self.weight.requires_grad))
            and (features.is_cuda or features.element_size() > 2)
            and not torch.are_deterministic_algorithms_enabled()
        )

    def _multiply(self, features: Tensor, residual: Tensor | None) -> Tensor:
        matrix = self.weight.reshape(self.in_channels, self.out_channels)
        product = features @ matrix if self.bias is None else torch.addmm(self.bias.to(matrix.dtype), features, matrix)
        return product if residual is None else product.add_(residual)

    def _kind(self) -> Kind:
        if self.subm or (self.conv1x1 and not any(self.padding) and not self.inverse):
            return Kind.SUBMANIFOLD
        return Kind.INVERSE if self.inverse else Kind.TRANSPOSED if self.transposed else Kind.REGULAR

    @outside_graphs
    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        if self._refusal is not None:
            raise RuntimeError(f"this layer's checkpoint was not loaded: {self._refusal}")
        features, weight, bias, key = input.features, self._weight_by_taps(), self.bias, self.indice_key
        if features.dim() != 2:
            raise ValueError(f"the features have shape {list(features.shape)}; a layer takes [N, C]")
        if features.shape[1] != self.in_channels:
            raise ValueError(f"the features have {features.shape[1]} channels; this layer takes {self.in_channels}")
        kind = self._kind()
        if self.conv1x1 and kind == Kind.SUBMANIFOLD:
            # spconv ignores the key of a one-tap layer, and models give it the key of their 3x3 layers.
            key = None
            if self._is_a_plain_product(features):
                product = self._multiply(features, None if add_input is None else input._rows_of(add_input))
                return input.replace_feature(self._activated(product))
        residual = None if add_input is None else add_input.features
        window = Window(kind, self.kernel_size, self.stride, self.padding, self.dilation, self.output_padding)
        plain = is_plain(features, weight, bias, residual)
        convolve: Any = sparse.conv_plainly if plain else sparse.conv

        def layer(features: Tensor, residual: Any, map: Any, rows: Any) -> Any:
            return convolve(features, weight, map, rows, bias, residual)

        result = input._through(window, key, layer, add_input, plain)
        result.features = self._activated(result.features)
        return result

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "indice_key")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class _Regular(SparseConvolution):
    _axes: int
    _subm = _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(
            self._axes,
            *sizes,
            bias,
            self._subm,
            transposed=self._transposed,
            indice_key=indice_key,
            algo=algo,
            **options,
        )


class _Submanifold(_Regular):
    _subm = True


class _Transposed(_Regular):
    _transposed = True


class _Inverse(SparseConvolution):
    _axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: str | None = None,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            self._axes,
            in_channels,
            out_channels,
            kernel_size,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            **options,
        )


class SparseConv1d(_Regular):
    _axes = 1


class SparseConv2d(_Regular):
    _axes = 2


class SparseConv3d(_Regular):
    _axes = 3


class SparseConv4d(_Regular):
    _axes = 4


class SubMConv1d(_Submanifold):
    _axes = 1


class SubMConv2d(_Submanifold):
    _axes = 2


class SubMConv3d(_Submanifold):
    _axes = 3


class SubMConv4d(_Submanifold):
    _axes = 4


class SparseConvTranspose1d(_Transposed):
    _axes = 1


class SparseConvTranspose2d(_Transposed):
    _axes = 2


class SparseConvTranspose3d(_Transposed):
    _axes = 3


class SparseConvTranspose4d(_Transposed):
    _axes = 4


class SparseInverseConv1d(_Inverse):
    _axes = 1


class SparseInverseConv2d(_Inverse):
    _axes = 2


class SparseInverseConv3d(_Inverse):
    _axes = 3


class SparseInverseConv4d(_Inverse):
    _axes = 4
