"""The exceptions of Tenon's calls."""

from enum import IntEnum

import torch


class Status(IntEnum):
    """The C ABI's ``TENON_ERROR_*`` values."""

    INVALID_ARGUMENT = 1
    UNSUPPORTED = 2
    WORKSPACE_TOO_SMALL = 3
    OUT_OF_MEMORY = 4
    CUDA_UNAVAILABLE = 5
    CUDA = 6
    CUDA_CONTEXT_RUINED = 7
    INTERNAL = 8
    CAPACITY_EXCEEDED = 9


class Error(RuntimeError):
    """``driver_code`` is the CUDA driver's own, or 0."""

    status = Status.INVALID_ARGUMENT
    driver_code = 0


class OutOfMemoryError(Error, torch.cuda.OutOfMemoryError):
    status = Status.OUT_OF_MEMORY


def failure(message: str, status: int, driver_code: int = 0) -> Error:
    error = (OutOfMemoryError if status == Status.OUT_OF_MEMORY else Error)(message)
    error.status, error.driver_code = Status(status), driver_code
    return error
