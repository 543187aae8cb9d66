"""The operators that take sites rather than a map: dense conversion, global pooling and reading at points."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from tenon._autograd import Optional, differentiable
from tenon._dispatch import kernel, operator, sizes
from tenon._native import bind, constants
from tenon._ops.sparse import MAX, Ints, reduction_code, with_rows
from tenon.errors import Error, Status, failure

_TO_DENSE, _FROM_DENSE = bind("sparse_to_dense"), bind("sparse_from_dense")
_GLOBAL_POOL, _REDUCE_BACKWARD = bind("sparse_global_pool_forward"), bind("sparse_reduce_backward")
_INTERPOLATE, _INTERPOLATE_BACKWARD = bind("sparse_interpolate_forward"), bind("sparse_interpolate_backward")


class _Operation(IntEnum):
    TO_DENSE = 0
    TO_CHANNELS_LAST = 1
    FROM_DENSE = 2
    # A reduction's code is added.
    POOL = 2


def sites_of(coordinates: Tensor, batch_size: int, spatial_shape: Ints, count: Optional = None) -> dict[str, Any]:
    """A ``tenon_sparse_sites``."""
    if 0 in spatial_shape:
        raise Error(f"spatial_shape is {list(spatial_shape)}; it must have 1 to 4 positive sizes, or none")
    return {"coordinates": coordinates, "count": count, "batch_size": batch_size, "spatial_shape": spatial_shape}


def _report_unless(checked: bool, beside: Tensor) -> Optional:
    """One that nothing reads. Without a report, a call waits and raises its fault."""
    return None if checked else beside.new_empty(constants.SPARSE_REPORT_SIZE, dtype=torch.int64)


def _at_sites_output(
    values: Tensor,
    coordinates: Tensor,
    _count: Optional,
    batch_size: int,
    spatial_shape: Ints,
    operation: int,
    _check: bool,
) -> Tensor:
    channels = values.shape[1] if values.dim() > 1 else 0
    if operation >= _Operation.FROM_DENSE:
        return values.new_empty(
            (sizes(coordinates, 2)[0] if operation == _Operation.FROM_DENSE else batch_size, channels)
        )
    shape, axes = (batch_size, channels, *spatial_shape), range(2, 2 + len(spatial_shape))
    order = (0, 1, *axes) if operation == _Operation.TO_DENSE else (0, *axes, 1)
    return torch.empty_permuted(shape, order, dtype=values.dtype, device=values.device)


@kernel(
    "_sparse_at_sites(Tensor values, Tensor coordinates, Tensor? count, int batch_size, int[] spatial_shape, int "
    "operation, bool check) -> Tensor",
    _at_sites_output,
)
def _at_sites(
    values: Tensor,
    coordinates: Tensor,
    count: Optional,
    batch_size: int,
    spatial_shape: Ints,
    operation: int,
    check: bool,
) -> Tensor:
    shared = {"sites": sites_of(coordinates, batch_size, spatial_shape, count), "report": _report_unless(check, values)}
    device, result = (
        values.get_device(),
        _at_sites_output(values, coordinates, count, batch_size, spatial_shape, operation, check),
    )
    if operation < _Operation.FROM_DENSE:
        _TO_DENSE(device, **shared, features=values, dense=result)
    elif operation == _Operation.FROM_DENSE:
        _FROM_DENSE(device, **shared, features=result, dense=values)
    else:
        _GLOBAL_POOL(device, **shared, features=values, output=result, reduction=operation - _Operation.POOL)
    return result


def _converted(name: str, values: Tensor, sites: tuple[Tensor, int, Ints], way: _Operation, back: _Operation) -> Tensor:
    coordinates, *grid = sites

    def convert(x: Tensor, at: Tensor, operation: int, check: bool) -> Tensor:
        return _at_sites(x, at, None, *grid, int(operation), check)  # type: ignore[arg-type, call-arg]

    result = convert(values, coordinates, way, True)
    return differentiable(
        name, result, (values,), (coordinates,), lambda incoming, saved, _: (convert(incoming, saved[0], back, False),)
    )


@operator(
    "sparse_to_dense(Tensor features, Tensor coordinates, int batch_size, int[] spatial_shape, bool "
    "channels_last) -> Tensor"
)
def to_dense(
    features: Tensor, coordinates: Tensor, batch_size: int, spatial_shape: Ints, channels_last: bool
) -> Tensor:
    way = _Operation.TO_CHANNELS_LAST if channels_last else _Operation.TO_DENSE
    return _converted("to_dense", features, (coordinates, batch_size, spatial_shape), way, _Operation.FROM_DENSE)


def values_at(dense: Tensor, coordinates: Tensor) -> Tensor:
    return _converted(
        "from_dense", dense, (coordinates, len(dense), dense.shape[2:]), _Operation.FROM_DENSE, _Operation.TO_DENSE
    )


@kernel(
    "_sparse_reduce_backward(Tensor grad, Tensor owners, Tensor? count, int reduction, Tensor? features, Tensor? "
    "output) -> Tensor",
    lambda grad, owners, *_: with_rows(grad, owners.shape[0]),
)
def _reduce_backward(
    grad: Tensor, owners: Tensor, count: Optional, reduction: int, features: Optional, output: Optional
) -> Tensor:
    result = with_rows(grad, owners.shape[0])
    _REDUCE_BACKWARD(
        grad.get_device(),
        owners=owners,
        count=count,
        features=features,
        output=output,
        grad_output=grad,
        grad_features=result,
        reduction=reduction,
    )
    return result


def reduced(name: str, rows: Tensor, result: Tensor, owners: Tensor, reduction: int) -> Tensor:
    """Attaches the gradient of a ``result`` that reduces the ``rows`` of each owner."""

    def rule(incoming: Tensor, saved: Sequence[Any], _: object) -> Sequence[Optional]:
        return (_reduce_backward(incoming, saved[0], None, reduction, *saved[1:]),)

    return differentiable(
        name, result, (rows,), (owners, *((rows, result) if reduction == MAX else (None, None))), rule
    )


@operator(
    "sparse_global_pool(Tensor features, Tensor coordinates, int batch_size, int[] spatial_shape, str reduction) "
    "-> Tensor"
)
def global_pool(features: Tensor, coordinates: Tensor, batch_size: int, spatial_shape: Ints, reduction: str) -> Tensor:
    code = reduction_code(reduction)
    output = _at_sites(features, coordinates, None, batch_size, spatial_shape, _Operation.POOL + code, True)
    return reduced("global pooling", features, output, coordinates[:, 0], code)


def _at_points_output(
    values: Tensor, coordinates: Tensor, _count: Optional, _batch_size: int, _shape: Ints, points: Tensor, *rest: Any
) -> Tensor:
    return with_rows(values, sizes(coordinates if rest[-1] else points, 2)[0])


@kernel(
    "_sparse_at_points(Tensor values, Tensor coordinates, Tensor? count, int batch_size, int[] spatial_shape, Tensor "
    "points, Tensor? batch_indices, int method, float origin, float scale, bool backward) -> Tensor",
    _at_points_output,
)
def _at_points(
    values: Tensor,
    coordinates: Tensor,
    count: Optional,
    batch_size: int,
    spatial_shape: Ints,
    points: Tensor,
    *rest: Any,
) -> Tensor:
    """From the sites' values to the points', or for the gradient the other way."""
    batch_indices, method, origin, scale, backward = rest
    result = _at_points_output(values, coordinates, count, batch_size, spatial_shape, points, backward)
    (_INTERPOLATE_BACKWARD if backward else _INTERPOLATE)(
        values.get_device(),
        sites=sites_of(coordinates, batch_size, spatial_shape, count),
        points=points,
        batch_indices=batch_indices,
        features=result if backward else values,
        output=values if backward else result,
        report=_report_unless(not backward, values),
        origin=origin,
        scale=scale,
        method=method,
    )
    return result


@operator(
    "sparse_interpolate(Tensor features, Tensor coordinates, int batch_size, int[] spatial_shape, Tensor points, "
    "Tensor? batch_indices, bool linear, float origin, float scale) -> Tensor"
)
def interpolate(
    features: Tensor,
    coordinates: Tensor,
    batch_size: int,
    spatial_shape: Ints,
    points: Tensor,
    batch_indices: Optional,
    linear: bool,
    origin: float,
    scale: float,
) -> Tensor:
    method = constants.SPARSE_INTERPOLATE_LINEAR if linear else constants.SPARSE_INTERPOLATE_NEAREST

    def carry(values: Tensor, saved: Sequence[Any], backward: bool) -> Tensor:
        return _at_points(
            values, saved[0], None, batch_size, spatial_shape, saved[1], saved[2], method, origin, scale, backward
        )

    def rule(incoming: Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Optional]:
        if wanted[1]:
            raise failure("interpolation has no gradient for its points in Tenon; detach them", Status.UNSUPPORTED)
        return carry(incoming, saved, True), None

    places = coordinates, points, batch_indices
    return differentiable("interpolation", carry(features, places, False), (features, points), places, rule)
