"""Swaps ocnn's layers for Tenon's in a model that is already built."""

import inspect
from collections import ChainMap

from torch import nn

from tenon.ocnn import conv, pool


def _counterpart(layer: nn.Module) -> nn.Module | None:
    name, package = type(layer).__name__, type(layer).__module__.partition(".")[0]
    own_class = getattr(conv, name, None) or getattr(pool, name, None)
    if package not in ("ocnn", "dwconv") or not name.startswith("Octree") or own_class is None:
        return None
    # A grouped layer keeps its kernel only in its groups.
    settings = ChainMap(*(vars(module) for module in layer.modules()))
    names = inspect.signature(own_class).parameters
    own: nn.Module = own_class(**{name: settings[name] for name in names if name in settings})
    for path, parameter in layer.named_parameters():
        owner, _, attribute = path.rpartition(".")
        setattr(own.get_submodule(owner), attribute, parameter)
    return own.train(layer.training)


def convert(model: nn.Module) -> nn.Module:
    """Replaces ocnn's and dwconv's layers in place, those inside ``ocnn.modules`` too, keeping their parameters."""
    if (own := _counterpart(model)) is not None:
        return own
    for name, child in model._modules.items():
        if child is not None:
            model._modules[name] = convert(child)
    return model
