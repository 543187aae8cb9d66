"""What the operators share in dealing with autograd and autocast."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from tenon._host import autocast_type
from tenon._native import constants
from tenon.errors import Error, Status, failure

Optional = Tensor | None
# From the incoming gradient, the saved tensors and which gradients are wanted, to one for each input.
Rule = Callable[[Tensor, Sequence[Any], Sequence[bool]], Sequence[Optional]]

_ACTIVATIONS: dict[str, int] = {
    name: getattr(constants, f"ACTIVATION_{name.upper()}") for name in ("none", "relu", "leaky_relu", "selu", "silu")
}


def activation_code(name: str) -> int:
    if name not in _ACTIVATIONS:
        raise Error(f"activation is '{name}'; it must be none, relu, leaky_relu, selu or silu")
    return _ACTIVATIONS[name]


def activated(x: Tensor, activation: str, negative_slope: float = 0.01) -> Tensor:
    if activation == "leaky_relu":
        return functional.leaky_relu(x, negative_slope)
    return x if activation == "none" else getattr(functional, activation)(x)


def needs_gradient(*inputs: Optional) -> bool:
    """Every operator asks this of its inputs, so it is also where a tangent, which would be dropped, is refused."""
    if forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in inputs
    ):
        raise failure("Tenon has no forward-mode derivatives", Status.UNSUPPORTED)
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


@dataclass
class _Call:
    name: str
    rule: Rule
    result: Tensor
    saved: Sequence[Optional]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *_inputs: Optional) -> Tensor:
        ctx.operator, ctx.rule = call.name, call.rule
        ctx.save_for_backward(*call.saved)
        return call.result

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Optional, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        with torch.no_grad():
            gradients = ctx.rule(incoming.resolve_neg(), saved, wanted)
        if torch.is_grad_enabled():
            name = f"the gradient of {ctx.operator}"
            gradients = [x if x is None else without_gradient(name, x, *saved, incoming) for x in gradients]
        return None, *gradients


def differentiable(
    name: str, result: Tensor, inputs: Sequence[Optional], saved: Sequence[Optional], rule: Rule
) -> Tensor:
    """Attaches ``rule`` to a result that was just computed from ``inputs``. It is differentiable once."""
    if not needs_gradient(*inputs):
        return result
    attached: Tensor = _Node.apply(_Call(name, rule, result, saved), *inputs)  # type: ignore[no-untyped-call]
    return attached


def without_gradient(name: str, result: Tensor, *inputs: Optional) -> Tensor:
    """Where an input requires a gradient, makes ``backward`` through ``result`` fail rather than silently stop."""

    def refuse(*_: object) -> Sequence[Optional]:
        raise failure(
            f"{name} has no gradient in Tenon; call it under no_grad, or detach its inputs", Status.UNSUPPORTED
        )

    return differentiable("", result, inputs, (), refuse)


def with_residual(sums: Tensor, residual: Optional) -> Tensor:
    if residual is not None and (residual.shape != sums.shape or residual.dtype != sums.dtype):
        raise Error(f"residual has shape {list(residual.shape)} and type {residual.dtype}; it must be like the output")
    return sums if residual is None else sums + residual


def region_type(main: Tensor) -> torch.dtype | None:
    """The type of the autocast region that applies to a tensor, if one does."""
    return autocast_type(main.device.type) if main.is_floating_point() and main.dtype != torch.float64 else None


def cast_to(dtype: torch.dtype, x: Any) -> Any:
    """As autocast does it, which leaves float64 and integers alone."""
    return x.to(dtype) if x is not None and x.is_floating_point() and x.dtype != torch.float64 else x


def either(dtype: torch.dtype, x: Any) -> Any:
    """For what may be float32 beside a half type."""
    return x if x is None or x.dtype == dtype else cast_to(torch.float32, x)
