"""Convolution and pooling through a kernel map, which is its memory and a descriptor that starts with its rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tenon._autograd import (
    Optional,
    activated,
    activation_code,
    cast_to,
    differentiable,
    either,
    needs_gradient,
    region_type,
    with_residual,
)
from tenon._dispatch import bias_gradient, epilogue, gradients_like, kernel, operator, sizes
from tenon._host import any_autocast
from tenon._native import bind, constants
from tenon.errors import Error

Ints = Sequence[int]
KernelMap = tuple[Tensor, Ints]
_CONV, _CONV_BACKWARD = bind("sparse_conv_forward"), bind("sparse_conv_backward")
_POOL, _POOL_BACKWARD, _NEIGHBORS = bind("sparse_pool_forward"), bind("sparse_pool_backward"), bind("sparse_neighbors")
MAX: int = constants.SPARSE_REDUCE_MAX


def reduction_code(name: str) -> int:
    if name not in ("sum", "mean", "max"):
        raise Error(f"reduction is '{name}'; it must be sum, mean or max")
    return int(getattr(constants, f"SPARSE_REDUCE_{name.upper()}"))


def with_rows(values: Tensor, rows: int, dtype: torch.dtype | None = None) -> Tensor:
    return values.new_empty(rows, sizes(values, 2)[1], dtype=dtype)


def _device(features: Tensor, map: Tensor) -> int:
    if (device := features.get_device()) != map.get_device():
        raise Error(f"the features are on {features.device} but their sites are on {map.device}")
    return device


def _layer(features: Tensor, weight: Tensor, map: Any) -> dict[str, Any]:
    group_channels = weight.shape[-1] if weight.dim() else 0
    groups = sizes(features, 2)[1] // (group_channels or 1) or 1
    return {"map": map, "features": features, "weight": weight, "groups": groups}


def conv_plainly(features: Tensor, weight: Tensor, map: Any, rows: int, bias: Optional, residual: Optional) -> Tensor:
    """Through a map's capsule."""
    output, finish = features.new_empty(rows, weight.shape[0]), epilogue(None, bias, residual, 0, 0.0)
    _CONV(features.get_device(), _layer(features, weight, map), output=output, epilogue=finish)
    return output


def _conv_output(features: Tensor, weight: Tensor, _map: Tensor, descriptor: Ints, *_: object) -> Tensor:
    return features.new_empty(descriptor[1], *weight.shape[:1])


@kernel(
    "_sparse_conv(Tensor features, Tensor weight, Tensor map, int[] descriptor, Tensor? scale, Tensor? bias, Tensor? "
    "residual, int activation, float negative_slope) -> Tensor",
    _conv_output,
)
def _conv(
    features: Tensor,
    weight: Tensor,
    map: Tensor,
    descriptor: Ints,
    scale: Optional,
    bias: Optional,
    residual: Optional,
    activation: int,
    negative_slope: float,
) -> Tensor:
    output = _conv_output(features, weight, map, descriptor)
    finish = epilogue(scale, bias, residual, activation, negative_slope)
    _CONV(_device(features, map), _layer(features, weight, (map, descriptor)), output=output, epilogue=finish)
    return output


def _conv_gradients(
    grad: Tensor, features: Tensor, weight: Tensor, _map: Tensor, _descriptor: Ints, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    return *gradients_like(wanted, features, weight), bias_gradient(wanted[2], grad)


@kernel(
    "_sparse_conv_backward(Tensor grad, Tensor features, Tensor weight, Tensor map, int[] descriptor, bool[3] wanted) "
    "-> (Tensor, Tensor, Tensor)",
    _conv_gradients,
)
def _conv_backward(
    grad: Tensor, features: Tensor, weight: Tensor, map: Tensor, descriptor: Ints, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """The weight, and so its gradient, may be float32 beside a half type."""
    results = _conv_gradients(grad, features, weight, map, descriptor, wanted)
    forward = _layer(features, weight.to(features.dtype), (map, descriptor))
    _CONV_BACKWARD(
        _device(features, map),
        forward=forward,
        grad_output=grad,
        grad_features=results[0],
        grad_weight=results[1],
        grad_bias=results[2],
    )
    return results


@operator(
    "sparse_conv(Tensor features, Tensor weight, Tensor map, int[] descriptor, Tensor? bias=None, Tensor? "
    "residual=None) -> Tensor"
)
def conv(
    features: Tensor, weight: Tensor, map: Tensor, descriptor: Ints, bias: Optional = None, residual: Optional = None
) -> Tensor:
    master = weight
    if any_autocast() and (dtype := region_type(features)):
        master, bias = either(dtype, weight), either(dtype, bias)
        features, weight, residual = (cast_to(dtype, x) for x in (features, weight, residual))
    if not needs_gradient(features, master, bias, residual):
        return _conv(features, weight, map, descriptor, None, bias, residual, 0, 0.0)

    def rule(incoming: Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Optional]:
        return _conv_backward(incoming, saved[0], saved[1], saved[2], descriptor, wanted)

    sums = _conv(features, weight, map, descriptor, None, bias, None, 0, 0.0)
    return with_residual(
        differentiable("sparse convolution", sums, (features, master, bias), (features, master, map), rule), residual
    )


def _pool_output(
    features: Tensor, _map: Tensor, descriptor: Ints, _reduction: int, _activation: int, winners: bool
) -> tuple[Tensor, Any]:
    return with_rows(features, descriptor[1]), with_rows(features, descriptor[1], torch.int32) if winners else None


@kernel(
    "_sparse_pool(Tensor features, Tensor map, int[] descriptor, int reduction, int activation, bool winners) -> "
    "(Tensor, Tensor)",
    _pool_output,
)
def _pool(
    features: Tensor, map: Tensor, descriptor: Ints, reduction: int, activation: int, winners: bool
) -> tuple[Tensor, Any]:
    output, found = _pool_output(features, map, descriptor, reduction, activation, winners)
    _POOL(
        _device(features, map),
        map=(map, descriptor),
        features=features,
        output=output,
        epilogue=epilogue(None, None, None, activation, 0.01),
        reduction=reduction,
        winners=found,
    )
    return output, found


@kernel(
    "_sparse_select(Tensor features, Tensor map, int[] descriptor, Tensor winners) -> Tensor",
    lambda features, _map, descriptor, _winners: with_rows(features, descriptor[1]),
)
def _select(features: Tensor, map: Tensor, descriptor: Ints, winners: Tensor) -> Tensor:
    output, reduction = with_rows(features, descriptor[1]), constants.SPARSE_REDUCE_WINNER
    _POOL(
        _device(features, map),
        map=(map, descriptor),
        features=features,
        output=output,
        reduction=reduction,
        winners=winners,
    )
    return output


@kernel(
    "_sparse_pool_backward(Tensor grad, Tensor map, int[] descriptor, int reduction, Tensor? features, Tensor? output, "
    "Tensor? winners) -> Tensor",
    lambda grad, _map, descriptor, *_: with_rows(grad, descriptor[0]),
)
def _spread(
    grad: Tensor, map: Tensor, descriptor: Ints, reduction: int, features: Optional, output: Optional, winners: Optional
) -> Tensor:
    result = with_rows(grad, descriptor[0])
    forward = {
        "map": (map, descriptor),
        "features": features,
        "output": output,
        "reduction": reduction,
        "winners": winners,
    }
    _POOL_BACKWARD(_device(grad, map), forward=forward, grad_output=grad, grad_features=result)
    return result


def _pooled(
    features: Tensor, map: Tensor, descriptor: Ints, reduction: int, activation: int, winners: bool
) -> tuple[Tensor, Any]:
    output, found = _pool(features, map, descriptor, reduction, activation, winners)
    compared = (features, output) if reduction == MAX and not winners else (None, None)

    def rule(incoming: Tensor, saved: Sequence[Any], _: object) -> Sequence[Optional]:
        return (_spread(incoming, saved[0], descriptor, reduction, *saved[1:]),)

    return differentiable("sparse pooling", output, (features,), (map, *compared, found), rule), found


@operator("sparse_pool(Tensor features, Tensor map, int[] descriptor, str reduction, str activation) -> Tensor")
def pool(features: Tensor, map: Tensor, descriptor: Ints, reduction: str, activation: str) -> Tensor:
    code, tracked = activation_code(activation), needs_gradient(features)
    output, _ = _pooled(features, map, descriptor, reduction_code(reduction), 0 if tracked else code, False)
    return activated(output, activation) if tracked else output


@operator("sparse_max_pool(Tensor features, Tensor map, int[] descriptor) -> (Tensor, Tensor)")
def max_pool(features: Tensor, map: Tensor, descriptor: Ints) -> tuple[Tensor, Tensor]:
    return _pooled(features, map, descriptor, MAX, 0, True)


@operator("sparse_unpool(Tensor features, Tensor winners, Tensor map, int[] descriptor) -> Tensor")
def unpool(features: Tensor, winners: Tensor, map: Tensor, descriptor: Ints) -> Tensor:
    output = _spread(features, map, descriptor, MAX, None, None, winners)
    return differentiable(
        "unpooling",
        output,
        (features,),
        (map, winners),
        lambda incoming, saved, _: (_select(incoming, saved[0], descriptor, saved[1]),),
    )


@operator("sparse_neighbors(Tensor map, int[] descriptor, int taps) -> Tensor")
def neighbors(map: Tensor, descriptor: Ints, taps: int) -> Tensor:
    table = map.new_empty(descriptor[1], taps, dtype=torch.int32)
    _NEIGHBORS(map.get_device(), map=(map, descriptor), neighbors=table)
    return table
