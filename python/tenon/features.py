"""From two images to matches, with ALIKED and LightGlue."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenon import _files
from tenon._host import as_tensor
from tenon._native import bind, constants
from tenon.errors import Error

__all__ = ["Aliked", "Features", "LightGlue", "Matches"]

_EXTRACT, _MATCH = bind("features_extract"), bind("features_match")
_LOADERS = {name: bind(f"features_{name}_load") for name in ("aliked", "lightglue")}


class Features(NamedTuple):
    """One image's points. For LightGlue they may come from any extractor, and need no scores."""

    keypoints: Tensor
    """[N, 2], as (x, y) in pixels."""
    descriptors: Tensor
    """[N, width]."""
    image_size: Sequence[float] | None = None
    """(width, height); by default the extent of the keypoints."""
    scores: Tensor | None = None
    """[N]."""
    scales: Tensor | None = None
    """[N], in pixels, for SIFT's weights."""
    orientations: Tensor | None = None
    """[N], in radians, for SIFT's weights."""


class Matches(NamedTuple):
    """What ``LightGlue`` finds."""

    pairs: Tensor
    """int64 [M, 2]: a row of the first features and a row of the second."""
    scores: Tensor
    """[M], each pair's probability."""
    layers: int
    """How many layers ran."""


def _load(name: str, file: _files.File, device: _files.Device, dtype: torch.dtype) -> tuple[int, Any]:
    """The GPU's number, or -1, and the handle."""
    number = _files.resolved(device)[1]
    settings = {"device": number, "dtype": dtype}
    return number, _files.load(
        file, lambda content: _LOADERS[name](-1, weights={"file": content, **settings}, model=True)
    )


class Aliked:
    """Finds and describes keypoints, from the authors' ``.pth`` file or safetensors.

    It keeps the scores over ``threshold``, and past ``max_keypoints`` only the best. ``top_k`` replaces both, and
    keeps the best maxima, however weak. Any number of threads may call one model.

    On a GPU it can compute in float16, and takes images from the host too. Results are float32, on its ``device``.
    """

    def __init__(
        self,
        weights: _files.File,
        device: _files.Device = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        threshold: float = 0.2,
        max_keypoints: int = 5000,
        top_k: int | None = None,
    ) -> None:
        self.threshold, self.max_keypoints, self.top_k = threshold, max_keypoints, top_k
        self._device, self._model = _load("aliked", weights, device, dtype)

    def __call__(self, image: Any, mask: Any = None, *, bgr: bool = False) -> Features:
        """``image`` is a tensor or an array [H, W] or [H, W, 1, 3 or 4], of uint8 or of floats from 0 to 1.

        No keypoint is kept where ``mask``, [H, W], is 0.
        """
        if self.max_keypoints < 1 or (self.top_k is not None and self.top_k < 1):
            raise Error(f"max_keypoints is {self.max_keypoints} and top_k is {self.top_k}; a limit must be positive")
        image = as_tensor(image)
        keypoints, descriptors, scores = _EXTRACT(
            self._device,
            model=self._model,
            image=image,
            mask=None if mask is None else as_tensor(mask).bool().view(torch.uint8),
            threshold=self.threshold or -1,
            max_keypoints=self.max_keypoints,
            top_k=self.top_k,
            flags=constants.FEATURES_BGR * bool(bgr),
            keypoints=True,
            descriptors=True,
            scores=True,
        )
        return Features(keypoints, descriptors, (image.shape[1], image.shape[0]), scores)


def _points(features: Any) -> dict[str, Any]:
    def field(name: str) -> Any:
        return features.get(name) if isinstance(features, Mapping) else getattr(features, name, None)

    given = {name: field(name) for name in ("keypoints", "descriptors", "scales", "orientations", "image_size")}
    given["orientations"] = field("oris") if given["orientations"] is None else given["orientations"]
    points: dict[str, Any] = {name: as_tensor(value) for name, value in given.items() if value is not None}
    if "keypoints" in points and points["keypoints"].dim() == 3:
        # The authors' extractors give a batch of one.
        points = {name: value.squeeze(0) for name, value in points.items()}
    if "keypoints" in points and not points["keypoints"].is_floating_point():
        points["keypoints"] = points["keypoints"].float()
    return points | {"image_size": points["image_size"].flatten().tolist() if "image_size" in points else None}


class LightGlue:
    """Matches two images' points, from the authors' file for ALIKED, SuperPoint, DISK or SIFT, or safetensors.

    With ``adaptive`` it stops early, and drops the points that cannot match. A match's probability must pass
    ``threshold``. ``device`` and ``dtype`` are as for ``Aliked``. Any number of threads may call one model.
    """

    def __init__(
        self,
        weights: _files.File,
        device: _files.Device = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        adaptive: bool = True,
        threshold: float = 0.1,
    ) -> None:
        self.adaptive, self.threshold = adaptive, threshold
        self._device, self._model = _load("lightglue", weights, device, dtype)

    def __call__(self, a: Any, b: Any) -> Matches:
        """Each is ``Features``, or a dict or an object with their names, as the authors' extractors return."""
        pairs, scores, (layers, *_) = _MATCH(
            self._device,
            model=self._model,
            a=_points(a),
            b=_points(b),
            threshold=self.threshold or -1,
            flags=0 if self.adaptive else constants.FEATURES_NO_EARLY_EXIT | constants.FEATURES_NO_PRUNING,
            pairs=True,
            scores=True,
            layers=True,
        )
        return Matches(pairs.long(), scores, layers)
