"""What Tenon takes from PyTorch: streams, settings, memory and threads. Its differences between releases end here."""

import ctypes
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad

from tenon import _bridge
from tenon.errors import failure

# The public twins of these functions cost microseconds each, which a small layer's time shows.
_C: Any = torch._C

if torch.__version__ < (2, 1):  # type: ignore[operator]
    raise ImportError(f"Tenon needs PyTorch 2.1 or later, not {torch.__version__}")

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
under_transforms: Callable[[], bool] = _C._are_functorch_transforms_active
below_autograd: Callable[[], Any] = _C._AutoDispatchBelowAutograd


Function = TypeVar("Function", bound=Callable[..., Any])


def outside_graphs(function: Function) -> Function:
    """``torch.compile`` breaks its graph at this function, whose results' sizes, for one, depend on the data.

    ``torch.compiler.disable`` alone would import the compiler with Tenon, and slow every call.
    """

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if is_compiling():
            return torch.compiler.disable(function)(*arguments, **named)
        return function(*arguments, **named)

    return cast(Function, call)


def as_tensor(values: Any) -> torch.Tensor:
    """PyTorch's own refuses NumPy's negative strides, as in ``image[..., ::-1]``, and warns of read-only arrays."""
    if isinstance(values, torch.Tensor):
        return values
    return torch.as_tensor(values.copy() if hasattr(values, "copy") else values)


def autocast_type(device: str) -> torch.dtype | None:
    """That of the enclosing autocast region on this kind of device, if there is one."""
    if hasattr(torch, "get_autocast_dtype"):
        return (
            torch.get_autocast_dtype(device)
            if device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
            else None
        )
    if device == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


def _openmp_parallel() -> int:
    """The address of the function that starts PyTorch's OpenMP threads, or 0 in a build without them."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    return ctypes.cast(getattr(library, "GOMP_parallel", 0), ctypes.c_void_p).value or 0


def lend_to_bridge(tf32_flag: int, deterministic_flag: int) -> None:
    # The older query raises once a program has used the newer settings.
    precision = getattr(_C, "_get_fp32_precision_getter", None)

    # The bridge calls this under any frame, and the compiler would take it for one to compile.
    @outside_graphs
    def settings(device: int) -> tuple[int, int, int]:
        """The stream, the number of threads and the flags."""
        flags = deterministic_flag if _C._get_deterministic_algorithms() else 0
        if device < 0:
            return 0, torch.get_num_threads(), flags
        tf32 = precision("cuda", "matmul") == "tf32" if precision else _C._get_cublas_allow_tf32()
        return _C._cuda_getCurrentRawStream(device), 0, flags | tf32_flag if tf32 else flags

    _bridge.configure(
        torch.Tensor,
        torch.nn.Parameter,
        (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int32, torch.int64),
        (_C._get_tracing_state, _C._len_torch_dispatch_stack, under_transforms),
        any_autocast,
        torch.is_grad_enabled,
        partial(getattr, forward_ad, "_current_level"),
        settings,
        getattr(_C, "_cuda_exchangeDevice", None),
        getattr(_C, "_cuda_cudaCachingAllocator_raw_alloc", None),
        getattr(_C, "_cuda_cudaCachingAllocator_raw_delete", None),
        _C._from_dlpack,
        failure,
        torch.cuda.OutOfMemoryError,
        _openmp_parallel(),
    )
