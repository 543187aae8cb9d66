"""Loads the libtorch adapter and registers its operators as ``torch.ops.tenon``."""

import ctypes
from pathlib import Path

import torch

_REBUILD = "reinstall Tenon with `pip install --no-build-isolation --force-reinstall --no-deps .`"

try:
    _adapter = ctypes.CDLL(str(Path(__file__).with_name("libtenon_torch.so")))
except OSError as error:
    raise ImportError(
        f"Tenon's adapter does not load with PyTorch {torch.__version__} ({error}); {_REBUILD}"
    ) from error


def _text(function: str) -> str:
    export = _adapter[function]
    export.restype = ctypes.c_char_p
    return bytes(export() or b"").decode()


def _register() -> None:
    built_for = _text("tenon_python_torch_version")
    if built_for.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise ImportError(f"Tenon was built for PyTorch {built_for}, not {torch.__version__}; {_REBUILD}")
    if failure := _text("tenon_python_register"):
        raise ImportError(f"Tenon's operators could not be registered: {failure}")


def build_info() -> str:
    """The version, the CUDA release and the GPU architectures of this build."""
    return _text("tenon_deform_build_info")


_register()
__version__ = _text("tenon_deform_version")
ops = torch.ops.tenon
