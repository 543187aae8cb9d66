"""What the loaders of models share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tenon.errors import Error, failure

File = str | os.PathLike[str] | bytes
Device = torch.device | str | int

_MAX_FILE_BYTES = 2**31 - 1


def resolved(device: Device) -> tuple[torch.device, int]:
    """With the number that the C calls take."""
    probe = torch.empty(0, device=device)
    if probe.device.type not in ("cpu", "cuda"):
        raise Error(f"device is {device}; it must be the CPU or a CUDA GPU")
    return probe.device, probe.get_device()


def prefix(file: File) -> str:
    """What a message about it starts with."""
    return "" if isinstance(file, bytes) else f"{file}: "


def load(file: File, call: Callable[[Tensor], tuple[Any]]) -> Any:
    """The handle that ``call`` makes from the file's bytes."""
    if not isinstance(file, bytes) and (Path(file).stat().st_size > _MAX_FILE_BYTES or not Path(file).is_file()):
        raise Error(f"{prefix(file)}it must be a file of under 2 GiB")
    content = bytearray(file if isinstance(file, bytes) else Path(file).read_bytes())
    try:
        return call(torch.frombuffer(content, dtype=torch.uint8) if content else torch.empty(0, dtype=torch.uint8))[0]
    except Error as error:
        raise failure(f"{prefix(file)}{error}", error.status, error.driver_code) from None
