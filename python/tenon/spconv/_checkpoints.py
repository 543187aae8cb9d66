"""Which release of spconv wrote a checkpoint, decided once from all of its weights.

A layer is shown only its own part of a checkpoint. So each one that loads adds what its weight's shape allows, and the
earlier layers load again if that changes the answer.
"""

import copy
import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

LAYOUTS = {
    "spconv2": "spconv 2.2 and later, [Co, kernel, C]",
    "spconv1": "spconv 1.x and mmcv, [kernel, C, Co]",
    "spconv2.1": "spconv 2.1 on a GPU, [kernel, Co, C] for over 32 taps or ConvAlgo.Native and else as later releases",
    "spconv2.1-native": "spconv 2.1 on the CPU or with ConvAlgo.Native throughout, [kernel, Co, C]",
}
# Pruning keeps the last two in the place of the first.
_WEIGHTS = "weight", "weight_orig", "weight_mask"

Layer = Any


def _output_axis(layer: Layer, layout: str) -> int:
    """Where a layout has the output channels. The other axes are always in today's order."""
    native = math.prod(layer.kernel_size) > 32 or getattr(layer.algo, "name", None) == "Native"
    return {"spconv2": 0, "spconv1": -1, "spconv2.1": -2 if native else 0, "spconv2.1-native": -2}[layout]


def _todays_shape(layer: Layer) -> tuple[int, ...]:
    return layer.out_channels, *layer.kernel_size, layer.in_channels // layer.groups


def _fits(layer: Layer, stored: Tensor, layout: str) -> bool:
    shape = list(stored.shape)
    return len(shape) == layer.ndim + 2 and (shape.pop(_output_axis(layer, layout)), *shape) == _todays_shape(layer)


def _converted(layer: Layer, stored: Tensor, layout: str) -> Tensor:
    # Every release reads a one-tap layer's values as the same matrix.
    return (
        stored.reshape(_todays_shape(layer))
        if layer._holds_a_matrix()
        else stored.movedim(_output_axis(layer, layout), 0)
    )


def _objection(layer: Layer, key: str, layouts: Sequence[str]) -> str | None:
    """Why a weight that may be in any of these layouts cannot be loaded."""
    if len({_output_axis(layer, layout) for layout in layouts}) > 1 and not layer._holds_a_matrix():
        choices = "; ".join(f'"{layout}" for {LAYOUTS[layout]}' for layout in layouts)
        return (
            f"the checkpoint's shapes do not settle the layout of {key}; load "
            f"tenon.spconv.convert_state_dict(model, state_dict, layout=...) instead, with {choices}"
        )
    if "spconv1" not in layouts:
        return None
    if layer.subm and any(size > 1 and gap > 1 for size, gap in zip(layer.kernel_size, layer.dilation, strict=True)):
        return (
            f"{key} is from spconv 1.x or mmcv, which pad a dilated submanifold layer by kernel // 2, off centre; "
            "Tenon centres it, so the layer must be trained again"
        )
    if math.prod(layer.kernel_size) == 1 and not layer.subm and (math.prod(layer.stride) > 1 or any(layer.padding)):
        return (
            f"{key} is from spconv 1.x or mmcv, which ignore the stride and padding of a one-tap layer; build it "
            "with stride 1 and no padding to get their results"
        )
    return None


def _settle(fitting: Sequence[Sequence[str]], assume_1x: bool) -> list[list[str]]:
    """From the layouts that each weight's shape allows, those that the whole checkpoint does."""
    common = [layout for layout in LAYOUTS if all(layout in own for own in fitting)]
    for preferred in ("spconv1",) * assume_1x + ("spconv2",):
        if preferred in common:
            return [[preferred]] * len(fitting)
    if common:
        return [common] * len(fitting)
    # Programs merge a checkpoint into the model's own state, which is in today's layout.
    older = [own for own in fitting if "spconv2" not in own]
    possible = {"spconv2", *(layout for layout in LAYOUTS if all(layout in own for own in older))}
    return [[layout for layout in own if layout in possible] or list(own) for own in fitting]


@dataclass
class _Entry:
    """One layer's part in a load. It keeps neither the layer nor the checkpoint alive."""

    layer: "weakref.ref[Layer]"
    prefix: str
    metadata: dict[str, Any]
    tensors: "weakref.WeakValueDictionary[str, Tensor]"
    fitting: list[str]
    layouts: list[str] = field(default_factory=list)

    def load(self, layouts: list[str], state: dict[str, Any], rest: Sequence[Any], errors: list[str]) -> None:
        layer: Layer = self.layer()
        self.layouts = layouts
        if layer._refusal in errors:
            errors.remove(layer._refusal)
        layer._refusal = _objection(layer, f"{self.prefix}weight", layouts)
        if layer._refusal is not None:
            errors.append(layer._refusal)
            return
        keys = [self.prefix + name for name in _WEIGHTS if self.prefix + name in state]
        weights = {
            key: _converted(layer, state[key], layouts[0]) for key in keys if _fits(layer, state[key], layouts[0])
        }
        layer._load_converted(state | weights, self.prefix, self.metadata, *rest)


class _Load(threading.local):
    """The load under way, which is known by the list of errors that all of its layers share."""

    errors: list[str] | None = None
    entries: list[_Entry]


_LOAD = _Load()


def load(
    layer: Layer, state: dict[str, Any], prefix: str, metadata: dict[str, Any], rest: Sequence[Any], assume_1x: bool
) -> None:
    """The body of ``_load_from_state_dict``. ``rest`` ends with the load's list of errors."""
    stored, errors = next((state[prefix + name] for name in _WEIGHTS if prefix + name in state), None), rest[-1]
    fitting = [layout for layout in LAYOUTS if isinstance(stored, Tensor) and _fits(layer, stored, layout)]
    if not fitting:
        layer._load_converted(state, prefix, metadata, *rest)
        return
    if _LOAD.errors is not errors:
        _LOAD.errors, _LOAD.entries = errors, []
    own = {key: value for key, value in state.items() if key.startswith(prefix)}
    tensors = weakref.WeakValueDictionary({key: value for key, value in own.items() if isinstance(value, Tensor)})
    _LOAD.entries.append(_Entry(weakref.ref(layer), prefix, metadata, tensors, fitting))
    *earlier, (entry, layouts) = zip(
        _LOAD.entries, _settle([entry.fitting for entry in _LOAD.entries], assume_1x), strict=True
    )
    entry.load(layouts, own, rest, errors)
    for entry, layouts in earlier:
        if layouts != entry.layouts and entry.layer() is not None:
            entry.load(layouts, dict(entry.tensors), (*rest[:-3], [], [], errors), errors)


def convert_state_dict(model: nn.Module, state_dict: Mapping[str, Any], layout: str) -> dict[str, Any]:
    """A copy of a checkpoint for ``model`` in today's layout, where the shapes alone do not tell what wrote it.

    ``layout`` is "spconv1" (also mmcv), "spconv2.1", "spconv2.1-native" or "spconv2".
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout is '{layout}'; it must be one of {', '.join(LAYOUTS)}")
    result: Any = OrderedDict(state_dict)
    result._metadata = copy.deepcopy(getattr(state_dict, "_metadata", {}))
    for path, layer in model.named_modules(remove_duplicate=False):
        keys = [f"{path}.{name}".lstrip(".") for name in _WEIGHTS if hasattr(layer, "_load_converted")]
        for key in (key for key in keys if key in state_dict):
            if not _fits(layer, state_dict[key], layout):
                raise ValueError(f"{key} has shape {list(state_dict[key].shape)}, which does not fit {LAYOUTS[layout]}")
            if objection := _objection(layer, key, [layout]):
                raise ValueError(objection)
            result[key] = _converted(layer, state_dict[key], layout).contiguous()
            result._metadata.setdefault(path, {})["version"] = 2
    return result  # type: ignore[no-any-return]
