"""Reading a feature map at points."""

from torch import Tensor

from tenon._ops import sample as ops


def sample_points(input: Tensor, points: Tensor) -> Tensor:
    """Reads ``input`` [N, C, H, W] at ``points`` [N, P, 2], as (x, y) in pixels, and returns [N, P, C].

    Float points are read bilinearly, and integer ones exactly. Outside the map are zeros. N may be left out.
    """
    return ops.sample_points(input, points)


def sample_patches(input: Tensor, points: Tensor, size: int) -> Tensor:
    """Like ``sample_points``, for the patch around each point: [N, P, C, size, size]. This is ALIKED's get_patches."""
    return ops.sample_patches(input, points, size)
