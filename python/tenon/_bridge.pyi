from collections.abc import Callable
from typing import Any

import torch

def configure(
    tensor: type,
    parameter: type,
    dtypes: tuple[torch.dtype, ...],
    tracers: tuple[Callable[[], object], ...],
    any_autocast: Callable[[], bool],
    is_grad_enabled: Callable[[], bool],
    tangent_level: Callable[[], int],
    settings: Callable[[int], tuple[int, int, int]],
    exchange_device: Callable[[int], int] | None,
    allocate: Callable[[int, int], int] | None,
    release: Callable[[int], None] | None,
    from_dlpack: Callable[[Any], torch.Tensor],
    error: Callable[[str, int, int], Exception],
    out_of_memory: type,
    parallel: int,
    /,
) -> None: ...
def bind(address: int, layout: tuple[int, list[Any]], /) -> Callable[..., Any]: ...
def is_direct(*arguments: object) -> bool:
    """Whether all are plain values or tensors with data, and nothing is tracing."""

def is_plain(*tensors: torch.Tensor | None) -> bool:
    """Whether they are direct, and need neither autocast nor a derivative."""

def deform_plainly(
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    stride: object,
    padding: object,
    dilation: object,
    function: int,
    /,
) -> torch.Tensor | None:
    """Calls ``tenon_deform_conv2d_forward`` at that address if all is plain and usual, and otherwise returns None."""
