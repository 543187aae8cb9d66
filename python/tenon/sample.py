"""Reading a feature map at points."""

from torch import Tensor

from tenon._native import ops


def sample_points(input: Tensor, points: Tensor) -> Tensor:
    """Reads ``input`` [N, C, H, W] at ``points`` [N, P, 2], as (x, y) in pixels, and returns [N, P, C].

    Float points are read bilinearly, and integer ones exactly. Outside the map are zeros. N may be left out.
    """
    result: Tensor = ops.sample_points(input, points)
    return result


def sample_patches(input: Tensor, points: Tensor, size: int) -> Tensor:
    """Like ``sample_points``, for the patch around each point: [N, P, C, size, size]. This is ALIKED's get_patches."""
    result: Tensor = ops.sample_patches(input, points, size)
    return result
