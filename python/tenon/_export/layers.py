"""Tenon's layers as nodes. A rule takes the recording, the call's result, and then its arguments."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tenon._export.recording import Recording, Value
from tenon.spconv import SparseConvTensor
from tenon.spconv._maps import Kind, Window
from tenon.spconv.conv import SparseConvolution
from tenon.spconv.pool import _GlobalPool, _Pool

_ACTIVATIONS = {"ReLU": "Relu", "Sigmoid": "Sigmoid", "LeakyReLU": "LeakyRelu"}


def _through(
    recording: Recording, operator: str, inputs: list[Any], window: Window, result: SparseConvTensor, **attributes: Any
) -> Value:
    kind, *sizes = window
    names = "kernel_size", "stride", "padding", "dilation", "output_padding"
    attributes |= {"kind": kind.name.lower(), **dict(zip(names, sizes, strict=True))}
    # A fourth input names the sites to return to.
    is_new = kind != Kind.SUBMANIFOLD and len(inputs) < 4
    sites = recording.new_sites(result._level) if is_new else recording.sites_of(result._level)
    value = recording.add(operator, inputs, sites, **attributes)
    if is_new:
        sites.value = value.name
    return value


def _convolution(
    recording: Recording,
    result: SparseConvTensor,
    layer: SparseConvolution,
    input: SparseConvTensor,
    add_input: SparseConvTensor | None = None,
) -> None:
    inputs: list[Any] = [recording.sparse(input, "a convolution"), layer._weight_by_taps(), layer.bias]
    window = Window(layer._kind(), layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.output_padding)
    if window.kind == Kind.INVERSE and (earlier := input.find_indice_pair(layer.indice_key)):
        window, target = earlier.undone(input._level, layer.indice_key), recording.sites_of(earlier.input)
        inputs.append(Value(target.value, target))
    value = _through(recording, "tenon.SparseConv", inputs, window, result, groups=layer.groups)
    if add_input is not None:
        value = recording.add("Add", [value, recording.sparse(add_input, "a residual")], value.sites)
    if operator := _ACTIVATIONS.get(getattr(layer.act_type, "name", layer.act_type)):
        slope = {"alpha": float(layer.act_alpha)} if operator == "LeakyRelu" else {}
        value = recording.add(operator, [value], value.sites, **slope)
    recording.bind(result.features, value)


def _pool(recording: Recording, result: SparseConvTensor, layer: _Pool, input: SparseConvTensor) -> None:
    inputs = [recording.sparse(input, "a pool")]
    value = _through(recording, "tenon.SparsePool", inputs, layer._window(), result, reduction=layer._reduction)
    recording.bind(
        result.features, recording.add("Relu", [value], value.sites) if layer._activation == "relu" else value
    )


def _global_pool(recording: Recording, result: Tensor, layer: _GlobalPool, input: SparseConvTensor) -> None:
    value = recording.sparse(input, "a global pool")
    recording.bind(result, recording.add("tenon.GlobalPool", [value], None, reduction=layer._reduction))


def _dense(recording: Recording, result: Tensor, input: SparseConvTensor, channels_first: bool = True) -> None:
    value = recording.add("tenon.ToDense", [recording.sparse(input, "dense")], None)
    last = [0, *range(2, result.dim()), 1]
    recording.bind(result, value if channels_first else recording.add("Transpose", [value], None, perm=last))


# The methods that are traced as a whole. The last one only compares sites, which the file's reader does too.
METHODS: list[tuple[type, str, Callable[..., None]]] = [
    (SparseConvolution, "forward", _convolution),
    (_Pool, "forward", _pool),
    (_GlobalPool, "forward", _global_pool),
    (SparseConvTensor, "dense", _dense),
    (SparseConvTensor, "_rows_of", lambda *_: None),
]
