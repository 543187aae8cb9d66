"""``cdist`` under ``torch.vmap``, ``torch.func.grad`` and ``jacrev``. A mapped axis becomes one more batch axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tenon._ops import distance as ops
from tenon.errors import Status, failure


def _batched(info: Any, axes: Sequence[int | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each with the mapped axis first, and then as many axes as the largest has, so that they broadcast as before."""
    moved = [
        x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, axes, strict=False)
    ]
    rank = max(x.dim() for x in moved)
    return [x.unflatten(0, (len(x), *[1] * (rank - x.dim()))) for x in moved]


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(incoming: Tensor, x1: Tensor, x2: Tensor, distances: Tensor, kind: int, p: float) -> Any:
        return ops.cdist_backward(incoming, x1, x2, distances, kind, p, (True, True))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is saved, but the transforms ask for this method."""

    @staticmethod
    def backward(ctx: Any, *_incoming: Tensor) -> Any:
        raise failure("the gradient of cdist has no gradient in Tenon", Status.UNSUPPORTED)

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        gradients = _Gradients.apply(*_batched(info, axes, arguments[:4]), *arguments[4:])  # type: ignore[no-untyped-call]
        ranks = (x.dim() + (axis is None) for x, axis in zip(arguments[1:3], axes[1:3], strict=True))
        return tuple(x.flatten(0, x.dim() - rank) for x, rank in zip(gradients, ranks, strict=True)), (0, 0)


class _Matrix(torch.autograd.Function):
    @staticmethod
    def forward(x1: Tensor, x2: Tensor, kind: int, p: float) -> Tensor:
        return ops.cdist_forward(x1, x2, kind, p, True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2], output)
        ctx.metric = inputs[2:]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        return *_Gradients.apply(incoming, *ctx.saved_tensors, *ctx.metric), None, None  # type: ignore[no-untyped-call]

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        if any(x.dim() - (axis is not None) < 2 for x, axis in zip(arguments[:2], axes, strict=False)):
            raise failure("cdist: each mapped side must be [..., rows, width]", Status.INVALID_ARGUMENT)
        return _Matrix.apply(*_batched(info, axes, arguments[:2]), *arguments[2:]), 0  # type: ignore[no-untyped-call]


def cdist(x1: Tensor, x2: Tensor, p: float, metric: str) -> Tensor:
    x1, x2 = ops.under_autocast(x1, x2)
    distances: Tensor = _Matrix.apply(x1, x2, ops.metric_code(metric, p), p)  # type: ignore[no-untyped-call]
    return distances.to(x1.dtype) if x1.is_floating_point() else distances
