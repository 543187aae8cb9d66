"""``torch.ops.tenon``, with the schemas of the libtorch adapter.

A public operator applies autocast, calls a kernel and attaches a gradient. A kernel makes one C call, and has a
twin that only allocates its results. Real tensors reach both directly. Those of a tracer go through the dispatcher.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tenon._bridge import is_direct
from tenon._host import below_autograd, is_compiling

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("tenon", "FRAGMENT")


def _define(schema: str, **kernels: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]
    # An extension that was built with the adapter may have come first.
    if not hasattr(torch.ops.tenon, name):
        _LIBRARY.define(schema)
        for key, function in kernels.items():
            _LIBRARY.impl(name, function, key)
    return getattr(torch.ops.tenon, name).default


def operator(schema: str) -> Callable[[Function], Function]:
    """The function has the schema's defaults, and is then called with positional arguments only."""

    def define(function: Function) -> Function:
        dispatched = _define(schema, CompositeImplicitAutograd=function)

        def call(*arguments: Any) -> Any:
            return function(*arguments) if not is_compiling() and is_direct(*arguments) else dispatched(*arguments)

        return cast(Function, call)

    return define


def kernel(schema: str, shapes: Callable[..., Any]) -> Callable[[Function], Function]:
    def define(function: Function) -> Function:
        dispatched = _define(schema, CompositeExplicitAutograd=function, Meta=shapes)

        def call(*arguments: Any) -> Any:
            if is_direct(*arguments):
                return function(*arguments)
            with below_autograd():
                return dispatched(*arguments)

        return cast(Function, call)

    return define


def sizes(tensor: Tensor, rank: int) -> tuple[int, ...]:
    """Zeros for another rank, which is left for the library to name."""
    shape = tensor.shape
    return shape if len(shape) == rank else (0,) * rank


def epilogue(
    scale: Tensor | None, bias: Tensor | None, residual: Tensor | None, activation: int, negative_slope: float
) -> dict[str, Any] | None:
    """A ``tenon_epilogue``, if there is anything to do."""
    if scale is None and bias is None and residual is None and not activation:
        return None
    return {
        "scale": scale,
        "bias": bias,
        "residual": residual,
        "activation": activation,
        "negative_slope": negative_slope,
    }


def gradients_like(wanted: Any, *tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple(
        torch.empty_like(x) if want and x is not None else None for want, x in zip(wanted, tensors, strict=False)
    )


def bias_gradient(wanted: bool, incoming: Tensor) -> Tensor | None:
    """In the type of the sums; autograd rounds it to the bias's own."""
    return (
        incoming.new_empty(incoming.shape[1:2], dtype=torch.promote_types(incoming.dtype, torch.float32))
        if wanted
        else None
    )
