from collections.abc import Callable
from typing import Any

import torch

def configure(
    tensor: type,
    parameter: type,
    dtypes: tuple[torch.dtype, ...],
    tracers: tuple[Callable[[], object], ...],
    settings: Callable[[int], tuple[int, int, int]],
    allocate: Callable[[int, int, int], int],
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
