"""PyTorch's functions as nodes. A rule takes the recording, the function's result, and then its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tenon._export.recording import Recording, Value

Rule = Callable[..., Value]

# What these return does not depend on a tensor's values.
QUERIES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "len", "dtype", "device", "layout", "is_cuda", "stride"),
    *("get_device", "element_size", "is_contiguous", "is_floating_point", "requires_grad", "grad_fn", "repr", "hash"),
}
# A network has one type and one device.
COPIES = {"contiguous", "clone", "detach", "data", "to", "type", "type_as", "float", "half", "bfloat16", "cpu", "cuda"}


def _rows(recording: Recording, tensor: Any, operation: str) -> Value:
    value = recording.value(tensor, operation)
    return value if value.sites is not None else recording.refuse(f"{operation} on a dense tensor")


def _on_rows(recording: Recording, operator: str, input: Any, *constants: Any, **attributes: Any) -> Value:
    value = _rows(recording, input, operator.removeprefix("tenon."))
    return recording.add(operator, [value, *constants], value.sites, **attributes)


def _activation(operator: str) -> Rule:
    return lambda recording, _, input, inplace=False: _on_rows(recording, operator, input)


def _clip(recording: Recording, input: Tensor, low: Any, high: Any) -> Value:
    bounds = (None if it is None else torch.tensor(float(it), dtype=_stored_type(input)) for it in (low, high))
    if any(isinstance(it, Tensor) for it in (low, high)):
        recording.refuse("clamp with tensors as bounds")
    return _on_rows(recording, "Clip", input, *bounds)


def _stored_type(tensor: Tensor) -> torch.dtype:
    return tensor.dtype if tensor.element_size() == 2 else torch.float32


def _softplus(recording: Recording, _: Tensor, input: Tensor, beta: float = 1, threshold: float = 20) -> Value:
    if (beta, threshold) != (1, 20):
        recording.refuse("softplus with a beta or a threshold")
    return _on_rows(recording, "Softplus", input)


def _batch_norm(
    recording: Recording,
    _: Tensor,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    cudnn_enabled: bool = False,
) -> Value:
    if training or running_mean is None or running_var is None:
        recording.refuse("batch_norm on the batch's own statistics (call .eval(), and track running statistics)")
    scale = torch.ones_like(running_mean) if weight is None else weight
    shift = torch.zeros_like(running_mean) if bias is None else bias
    return _on_rows(recording, "BatchNormalization", input, scale, shift, running_mean, running_var, epsilon=float(eps))


def _dropout(recording: Recording, _: Tensor, input: Tensor, p: float = 0.5, training: bool = True, **__: Any) -> Value:
    return (
        recording.refuse("dropout in training (call .eval())") if training and p else recording.value(input, "dropout")
    )


def _add(recording: Recording, _: Tensor, input: Any, other: Any, alpha: float = 1) -> Value:
    # Python's `sum` starts from 0.
    terms = [_rows(recording, it, "add") for it in (input, other) if isinstance(it, Tensor) or it != 0]
    if alpha != 1 or (len(terms) == 2 and input.shape != other.shape):
        recording.refuse("add with an alpha or with broadcasting")
    return recording.add("Add", terms, terms[0].sites) if len(terms) == 2 else terms[0]


def _cat(recording: Recording, _: Tensor, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Value:
    parts = [_rows(recording, part, "cat") for part in tensors]
    if (dim if axis is None else axis) not in (1, -1):
        recording.refuse("cat along the rows")
    return recording.add("Concat", parts, parts[0].sites, axis=1)


def _linear(recording: Recording, _: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Value:
    return _on_rows(recording, "Gemm", input, weight, bias, transB=1)


def _reshape(name: str) -> Rule:
    def rule(recording: Recording, result: Tensor, input: Tensor, *_: Any, **__: Any) -> Value:
        value = recording.value(input, name)
        if result.dtype != input.dtype:
            recording.refuse(f"{name} as another type")
        if result.shape == input.shape:
            return value
        if value.sites is not None or result.dim() < 2 or len(result) != len(input):
            recording.refuse(f"{name} of sparse features, or one that does not keep the batch as its first axis")
        return recording.add("Reshape", [value, torch.tensor([0, *result.shape[1:]])], None)

    return rule


def _permute(name: str) -> Rule:
    def rule(recording: Recording, _: Tensor, input: Tensor, *arguments: Any, **keywords: Any) -> Value:
        # On a tensor whose sizes are its axes' numbers, the result's shape is the order.
        numbered = torch.empty(list(range(input.dim())), device="meta")
        value, order = recording.value(input, name), list(getattr(numbered, name)(*arguments, **keywords).shape)
        if value.sites is not None or order[0] != 0:
            recording.refuse(f"{name} of sparse features, or one that moves the batch axis")
        return recording.add("Transpose", [value], None, perm=order)

    return rule


_PLAIN = {
    "relu": "Relu",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "hardswish": "HardSwish",
    "mish": "Mish",
}

# By a function's name without underscores at its ends, which covers methods, operators and work in place.
RULES: dict[str, Rule] = {
    **{name: _activation(operator) for name, operator in {**_PLAIN, "silu": "tenon.Silu"}.items()},
    "leaky_relu": lambda r, _, input, negative_slope=0.01, inplace=False: _on_rows(
        r, "LeakyRelu", input, alpha=float(negative_slope)
    ),
    "elu": lambda r, _, input, alpha=1.0, inplace=False: _on_rows(r, "Elu", input, alpha=float(alpha)),
    "gelu": lambda r, _, input, approximate="none": _on_rows(r, "Gelu", input, approximate=approximate),
    "relu6": lambda r, _, input, inplace=False: _clip(r, input, 0, 6),
    "hardtanh": lambda r, _, input, min_val=-1, max_val=1, inplace=False: _clip(r, input, min_val, max_val),
    **dict.fromkeys(["clamp", "clip"], lambda r, _, input, min=None, max=None: _clip(r, input, min, max)),
    "softplus": _softplus,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    **dict.fromkeys(["add", "radd", "iadd"], _add),
    **dict.fromkeys(["cat", "concat", "concatenate"], _cat),
    "linear": _linear,
    **{name: _reshape(name) for name in ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")},
    **{name: _permute(name) for name in ("permute", "transpose", "swapaxes", "movedim", "moveaxis")},
}
