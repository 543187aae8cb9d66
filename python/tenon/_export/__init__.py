"""From a module on ``tenon.spconv`` to a network file."""

import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tenon._export.recording import ExportError, Recording
from tenon._export.tracer import Tracer, tensors_in
from tenon.network import Network
from tenon.spconv import SparseConvTensor
from tenon.spconv.utils import PointToVoxel

__all__ = ["ExportError", "export"]

# Relative errors in norm, for a whole network. The module rounds after each step that the file fuses.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TF32_TOLERANCE = 2e-2


def export(
    module: nn.Module,
    example: Any,
    path: str | os.PathLike[str],
    *,
    voxels: Mapping[str, Any] | PointToVoxel | None = None,
) -> None:
    """Traces ``module(*example)``, or ``module(example)`` if that is no tuple, and writes it as ONNX.

    The example holds a ``SparseConvTensor``, or else features and then indices as its first two tensors. ``voxels``
    lets the file run from points: it is a ``PointToVoxel``, whose voxels are averaged, or the keywords of
    ``tenon.voxelize``. Nothing is written unless the file gives the module's results on the example.
    """
    # It takes a while to import, and nothing else needs it.
    from tenon._export.file import serialise

    with torch.no_grad():
        tracer = Tracer(module, example if type(example) is tuple else (example,))
        expected = tracer.run()
    content = serialise(tracer.recording, voxels)
    _check(content, tracer.recording, expected)
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def _check(content: bytes, recording: Recording, expected: Sequence[Any]) -> None:
    features, start = recording.features, recording.start()
    network = Network(content, features.device)
    results = network(features, start.indices, start.batch_size)
    rounds_products = features.is_cuda and torch.backends.cuda.matmul.allow_tf32
    tolerance = max(_TOLERANCES[network.dtype], _TF32_TOLERANCE * rounds_products)
    for name, ours, theirs in zip(network.output_names, tensors_in(results), expected, strict=True):
        if isinstance(ours, SparseConvTensor) and isinstance(theirs, SparseConvTensor):
            if not torch.equal(ours.indices, theirs.indices):
                raise ExportError(f"on the example, the file's '{name}' has other sites than the module's")
            ours, theirs = ours.features, theirs.features
        if not theirs.isfinite().all():
            raise ExportError(f"on the example, the module's '{name}' is not finite, so the file cannot be checked")
        error, size = (ours.double() - theirs).norm(), theirs.double().norm()
        if not error <= tolerance * size:
            raise ExportError(
                f"on the example, the file's '{name}' differs from the module's by {error / size:.2g} of its norm; "
                "the module does something that tracing cannot see, such as writing through a view"
            )
