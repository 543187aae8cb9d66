"""The peer of ``tenon.features.LightGlue``: kornia's, which gives the authors' matches."""

import contextlib
import io
from typing import Any

import kornia.feature
import torch
from torch import Tensor


def peer(weights: dict[str, Tensor] | None, adaptive: bool = True, **settings: Any) -> Any:
    """Without weights it has random ones."""
    if not adaptive:
        settings |= {"depth_confidence": -1, "width_confidence": -1}
    with contextlib.redirect_stdout(io.StringIO()):
        model: Any = kornia.feature.LightGlue(None, **({"input_dim": 128} | settings)).eval()
    # On a GPU it would keep all of up to 1,536 points, and so give other matches than on the CPU.
    model.pruning_keypoint_thresholds = dict.fromkeys(model.pruning_keypoint_thresholds, -1)
    if weights is not None:
        missing = model.load_state_dict(weights, strict=False).missing_keys
        if set(missing) - {"confidence_thresholds"}:
            raise ValueError(f"the weights lack {missing}")
    return model


@torch.inference_mode()
def match(model: Any, a: dict[str, Tensor], b: dict[str, Tensor]) -> tuple[Tensor, Tensor, int]:
    """The pairs, their scores, and the layers that ran."""
    sides = {f"image{index}": {name: x[None] for name, x in side.items()} for index, side in enumerate((a, b))}
    result = model(sides)
    return result["matches"][0], result["scores"][0], result["stop"]
