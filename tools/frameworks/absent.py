"""Stand-ins for what the frameworks import and the compared models do not need: compiled operators and data sets."""

import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor

_PACKAGES = {
    *("SharedArray", "easydict", "einops", "lyft_dataset_sdk", "matplotlib", "numba", "nuscenes", "open3d", "peft"),
    *("plyfile", "pointgroup_ops", "pointops", "pointops2", "pycocotools", "pyquaternion", "shapely", "skimage", "six"),
    *("av2", "pandas", "huggingface_hub", "transformers", "flash_attn", "nvdiffrast", "rembg", "utils3d"),
    *("tensorboardX", "terminaltables", "torch_cluster", "torch_geometric", "torch_scatter", "trimesh", "wandb"),
}


def _segment_csr(rows: Tensor, starts: Tensor, reduce: str) -> Tensor:
    return torch.segment_reduce(rows, reduce, offsets=starts)


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "__version__":
            return "0"
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "segment_csr":
            return _segment_csr
        return type(name, (MagicMock,), {}) if name[0].isupper() else MagicMock(name=name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_compiled = name.endswith(("_cuda", "_ext")) and name.startswith("pcdet.")
        is_unbuilt = name in ("pcdet.version", "mmcv._ext") or name.startswith(
            "trellis.representations.mesh.flexicubes"
        )
        if is_compiled or is_unbuilt or name.split(".")[0] in _PACKAGES:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Its names are made when they are read."""


def install() -> None:
    """Last among the finders, so that whatever is installed, or provided by Tenon, comes first."""
    sys.meta_path.append(_Finder())
