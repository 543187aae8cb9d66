"""Makes ocnn's layers Tenon's in a model that is already built."""

from torch import nn
from torch.nn.utils import parametrize

from tenon.ocnn import conv, pool


def _counterpart(layer: nn.Module) -> type[nn.Module] | None:
    theirs = parametrize.type_before_parametrizations(layer)
    name, package = theirs.__name__, theirs.__module__.partition(".")[0]
    if package not in ("ocnn", "dwconv") or not name.startswith("Octree"):
        return None
    return getattr(conv, name, None) or getattr(pool, name, None)


def _twin(layer: nn.Module) -> nn.Module:
    """Another module with the same parameters, buffers and hooks."""
    twin = object.__new__(type(layer))
    vars(twin).update({name: value.copy() if isinstance(value, dict) else value for name, value in vars(layer).items()})
    twin._modules.update({name: _twin(child) for name, child in layer._modules.items() if child is not None})
    return twin


def convert(model: nn.Module) -> nn.Module:
    """Converts ocnn's and dwconv's layers in place, those inside ``ocnn.modules`` too, and returns the model.

    A single layer is left as it is, and the result shares its parameters.
    Only a layer's class changes, so all that is attached to it stays: parameters, buffers, hooks, pruning, weight norm.
    """
    model = _twin(model) if _counterpart(model) else model
    layers = [(path, layer, own) for path, layer in model.named_modules() if (own := _counterpart(layer))]
    for path, layer, _ in layers:
        if "forward" in vars(layer):
            raise ValueError(
                f"the layer '{path}' has a forward of its own, which would go on calling ocnn; convert the model "
                "before wrapping it"
            )
    for _, layer, own in layers:
        # A parametrised layer has a class of its own, which holds the parametrised names.
        layer.__class__ = (
            type(f"Parametrized{own.__name__}", (own,), dict(vars(type(layer))))
            if parametrize.is_parametrized(layer)
            else own
        )
    return model
