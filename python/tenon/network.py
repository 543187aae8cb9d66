"""A trained sparse network, run from its file."""

import ctypes
import warnings
from typing import Any

import torch
from torch import Tensor

from tenon import _files
from tenon._native import bind, call_on_handle, constants
from tenon._ops.sites import without_zeros
from tenon.errors import Error
from tenon.spconv import SparseConvTensor

_LOAD, _RUN, _GET = bind("network_load"), bind("network_run"), bind("network_results_get")


class _Info(ctypes.Structure):
    """A ``tenon_network_info``."""

    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("takes_points", ctypes.c_int32),
        ("channels", ctypes.c_int64),
        ("dimensions", ctypes.c_int64),
        ("output_count", ctypes.c_int64),
        ("output_names", ctypes.c_void_p),
        ("notes", ctypes.c_char_p),
        ("arena_bytes", ctypes.c_size_t),
    )


def _as_int32(numbers: Tensor) -> Tensor:
    """What int32 cannot hold must not wrap round to a valid number."""
    return numbers if numbers.dtype == torch.int32 else numbers.double().clamp(-(2**31), 2**31 - 1).int()


class Network:
    """Runs a file from ``tenon.export`` or from NVIDIA's exporter, given as a path or as its bytes.

    ``dtype`` is by default the file's. Capacities are ``margin`` times the largest counts seen. Any number of threads
    and streams may call one network.
    """

    def __init__(
        self,
        file: _files.File,
        device: _files.Device = "cpu",
        dtype: torch.dtype | None = None,
        margin: float = 1.25,
    ) -> None:
        self.device, self._number = _files.resolved(device)
        settings = {"device": self._number, "dtype": dtype, "margin": margin}
        self._handle = _files.load(file, lambda content: _LOAD(self._number, settings, file=content, network=True))
        info = self._info()
        half = torch.bfloat16 if info.code == constants.DTYPE_BFLOAT else torch.float16
        self.dtype, self.takes_points = torch.float32 if info.bits == 32 else half, bool(info.takes_points)
        self.output_names: list[str] = []
        at = info.output_names
        for _ in range(info.output_count):
            text = ctypes.string_at(at)
            self.output_names.append(text.decode())
            at += len(text) + 1
        self.notes: list[str] = info.notes.decode().splitlines()
        for note in self.notes:
            warnings.warn(f"{_files.prefix(file)}{note}", stacklevel=2)

    def _info(self) -> _Info:
        info = _Info(ctypes.sizeof(_Info))
        call_on_handle("network_describe", self._handle, info)
        return info

    @property
    def arena_bytes(self) -> int:
        """The memory that it holds for warmed-up frames."""
        return int(self._info().arena_bytes)

    def __call__(
        self,
        input: Tensor | SparseConvTensor,
        indices: Tensor | None = None,
        batch_size: int | None = None,
        *,
        batch_offsets: Tensor | None = None,
        fixed_capacities: bool = False,
    ) -> Any:
        """Takes features and ``indices``, a sparse tensor, or points. Returns one output or a tuple of them.

        ``batch_size`` is by default one more than the largest batch index. Points are one sample, unless
        ``batch_offsets`` divides them as for ``tenon.voxelize``. With ``fixed_capacities``, a frame that outgrows the
        earlier ones is an error, instead of taking longer.
        """
        if isinstance(input, SparseConvTensor):
            indices, batch_size = input._level.peek(), batch_size or input.batch_size
            input = input.features
        if batch_size is not None and batch_size < 1:
            raise Error(f"batch_size is {batch_size}; it must be positive")
        given = (
            {"points": input} if indices is None else {"features": input, "indices": _as_int32(indices).contiguous()}
        )
        (results,) = _RUN(
            self._number,
            given,
            network=self._handle,
            batch_offsets=None if batch_offsets is None else _as_int32(torch.as_tensor(batch_offsets).cpu()),
            batch_size=batch_size,
            flags=constants.NETWORK_FIXED_CAPACITIES * fixed_capacities,
            results=True,
        )
        outputs = tuple(self._output(results, index) for index in range(len(self.output_names)))
        return outputs[0] if len(outputs) == 1 else outputs

    def _output(self, results: Any, index: int) -> Any:
        wanted = dict.fromkeys(["values", "indices", "spatial_shape", "batch_size"], True)
        values, indices, shape, (batch_size, *_) = _GET(self._number, results=results, index=index, **wanted)
        return (
            values if indices is None else SparseConvTensor(values, indices, without_zeros(shape) or None, batch_size)
        )
