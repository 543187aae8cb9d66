"""Makes other packages' names resolve to Tenon, so that a framework runs unedited."""

import importlib.abc
import importlib.util
import multiprocessing.spawn
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from tenon import mmcv, ocnn, spconv

Fill = Callable[[ModuleType], None]


def _names_of(*sources: ModuleType) -> Fill:
    def fill(module: ModuleType) -> None:
        for source in sources:
            vars(module).update({name: value for name, value in vars(source).items() if not name.startswith("_")})

    return fill


def _fill_spconv(module: ModuleType) -> None:
    vars(module).update(__version__=spconv.__version__, ConvAlgo=spconv.ConvAlgo)
    for name in ("constants", "core", "utils"):
        importlib.import_module(f"spconv.{name}")


def _fill_tensorview(module: ModuleType) -> None:
    """Tenon's voxelisers take NumPy's arrays as they are."""
    vars(module).update(from_numpy=lambda array: array)


def _register_with_mmengine(module: ModuleType) -> None:
    registry = importlib.import_module("mmengine.registry").MODELS
    layers = {name: layer for name, layer in vars(mmcv.sparse).items() if "Conv" in name and hasattr(layer, "_axes")}
    for name, layer in (layers | {"DCN": mmcv.DeformConv2dPack, "DCNv2": mmcv.ModulatedDeformConv2dPack}).items():
        # mmdetection3d may have put spconv's layers under the same names already.
        if name not in registry.module_dict:
            registry.register_module(name, module=layer)


def _fill_missing_extension(module: ModuleType) -> None:
    """mmcv-lite has none, and ``mmcv.ops`` cannot be imported without it."""

    def refuse(name: str, *_arguments: Any, **_named: Any) -> None:
        raise NotImplementedError(
            f"{name} needs mmcv's compiled operators; Tenon has only its deformable and sparse layers"
        )

    def function(name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(refuse, name)

    vars(module).update(__getattr__=function)


def _replace_layers(module: ModuleType) -> None:
    layers = [name for name in ocnn.__all__ if name.startswith("Octree") and name != "Octree"]
    vars(module).update({name: getattr(ocnn, name) for name in layers})
    for name, part in list(sys.modules.items()):
        if name.startswith("ocnn.nn.octree_"):
            vars(part).update({layer: getattr(ocnn, layer) for layer in layers if layer in vars(part)})


_MMCV_MODULES = (
    "deform_conv",
    "modulated_deform_conv",
    "sparse_conv",
    "sparse_modules",
    "sparse_pool",
    "sparse_structure",
)

# For each package: the modules that Tenon is, those that it is unless they are installed, and those that it amends.
_REPLACED: dict[str, dict[str, Fill]] = {
    "spconv": {
        "spconv": _fill_spconv,
        "spconv.pytorch": _names_of(spconv),
        **{f"spconv.{name}": _names_of(getattr(spconv, name)) for name in ("constants", "core", "utils")},
        **{
            f"spconv.pytorch.{name}": _names_of(getattr(spconv, name))
            for name in ("constants", "conv", "core", "functional", "modules", "pool", "utils")
        },
        **dict.fromkeys(["spconv.pytorch.tables", "spconv.pytorch.identity"], _names_of(spconv.modules)),
    },
    "ocnn": {"dwconv": _names_of(ocnn.dwconv)},
    "mmcv": {f"mmcv.ops.{name}": _names_of(mmcv) for name in _MMCV_MODULES},
}
_IF_MISSING: dict[str, dict[str, Fill]] = {
    "spconv": {"cumm": _names_of(), "cumm.tensorview": _fill_tensorview},
    "mmcv": {"mmcv._ext": _fill_missing_extension},
}
_AMENDED: dict[str, dict[str, Fill]] = {
    "ocnn": {"ocnn.nn": _replace_layers},
    "mmcv": {"mmcv.ops": _register_with_mmengine},
}

PACKAGES = tuple(_REPLACED)
_provided: set[str] = set()


class _Loader(importlib.abc.Loader):
    def __init__(self, fill: Fill, first: importlib.abc.Loader | None = None) -> None:
        self._fill, self._first = fill, first

    def exec_module(self, module: ModuleType) -> None:
        if self._first is not None:
            self._first.exec_module(module)
        self._fill(module)


def _in(table: dict[str, dict[str, Fill]], name: str) -> Fill | None:
    return next((table[package][name] for package in _provided if name in table.get(package, ())), None)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        fill = _in(_REPLACED, name) or _in(_IF_MISSING, name)
        if fill and (_in(_REPLACED, name) or PathFinder.find_spec(name, path) is None):
            return ModuleSpec(name, _Loader(fill), origin="tenon", is_package=True)
        if (fill := _in(_AMENDED, name)) and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _Loader(fill, spec.loader)
            return spec
        return None


class _InWorker:
    """A spawned worker unpickles this before it imports the main script."""

    def __reduce__(self) -> tuple[Any, ...]:
        return provide, tuple(_provided)


def _install() -> None:
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {**prepare(name), "tenon": _InWorker()}
    sys.meta_path.insert(0, _Finder())


def provide(*packages: str) -> None:
    """Makes later imports of "spconv", "ocnn" or "mmcv" give Tenon's layers, in worker processes too.

    spconv need not be installed. ocnn and mmcv 2 must be, since only their layers are replaced; mmcv-lite will do.
    It raises ImportError if the real layers have been imported already.
    """
    if not packages or not set(packages) <= set(PACKAGES):
        raise ValueError(f"the packages are {packages}; they must be some of {PACKAGES}")
    for package in set(packages) - _provided:
        if taken := [name for name in (*_REPLACED[package], *_AMENDED.get(package, ())) if name in sys.modules]:
            raise ImportError(f"{taken[0]} is already imported; call tenon.provide before whatever imports it")
    if not _provided:
        _install()
    _provided.update(packages)
