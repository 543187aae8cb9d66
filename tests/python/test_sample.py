"""Sampling at points against grid_sample and unfold."""

import pytest
import tenon
import torch
from closeness import assert_close
from torch.nn import functional


def by_grid_sample(image, points, size):
    shifts = torch.arange(size) - (size - 1) // 2
    grid = points[:, :, None] + torch.cartesian_prod(shifts, shifts).flip(1)
    grid = 2 * grid / (torch.tensor(image.shape[:1:-1]) - 1) - 1
    return functional.grid_sample(image, grid, align_corners=True).transpose(1, 2).unflatten(3, (size, size))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("channels", "size"), [(1, 1), (70, 1), (9, 3), (4, 2)])
@pytest.mark.parametrize("ordered", [False, True])
def test_values_and_gradients_match_grid_sample(device, dtype, channels, size, ordered, request):
    if ordered:
        request.getfixturevalue("deterministic")
    for layout in (torch.contiguous_format, torch.channels_last):
        image = torch.randn(2, channels, 300, 7).to(dtype, memory_format=layout)
        points = (torch.rand(2, 500, 2, dtype=torch.float64) * torch.tensor([11, 304]) - 2.5).to(
            torch.promote_types(dtype, torch.float32)
        )
        incoming = torch.randn(2, 500, channels, size, size).to(dtype)
        ours = [x.to(device, copy=True).requires_grad_() for x in (image, points)]
        theirs = [x.double().requires_grad_() for x in (image, points)]
        got, expected = tenon.sample_patches(*ours, size), by_grid_sample(*theirs, size)
        gradients = (
            torch.autograd.grad(got, ours, incoming.to(device)),
            torch.autograd.grad(expected, theirs, incoming.double()),
        )
        for pair in zip((got, *gradients[0]), (expected, *gradients[1]), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("size", [1, 3, 4])
def test_whole_points_copy_patches_with_zeros_outside(device, dtype, size):
    image = torch.randn(3, 5, 6, device=device)
    image[1, 2, 2] = torch.inf
    image.requires_grad_()
    points = torch.cartesian_prod(torch.arange(5), torch.arange(6)).flip(1).to(device, dtype)
    expected = (
        functional.pad(image, [(size - 1) // 2, size // 2] * 2)
        .unfold(1, size, 1)
        .unfold(2, size, 1)
        .flatten(1, 2)
        .transpose(0, 1)
    )
    got = tenon.sample_patches(image, points, size)
    assert torch.equal(got, expected)
    assert torch.equal(*(torch.autograd.grad(x.sum(), image)[0] for x in (got, expected)))
    far = torch.tensor([[torch.iinfo(dtype).max, 0], [0, torch.iinfo(dtype).min]], dtype=dtype, device=device)
    assert not tenon.sample_patches(image, far, size).any()


def test_gradcheck_and_opcheck(device):
    inputs = torch.randn(2, 3, 4, 5), torch.rand(2, 6, 2) * 6 - 1
    inputs = tuple(x.to(device, torch.float64).requires_grad_() for x in inputs)
    assert torch.autograd.gradcheck(tenon.sample_points, inputs, nondet_tol=1e-12)
    torch.library.opcheck(torch.ops.tenon.sample_points, inputs)


def test_the_deterministic_gradient_repeats(device, deterministic):
    image, points = torch.randn(8, 3, 3, device=device, requires_grad=True), torch.rand(5000, 2, device=device) * 2
    gradients = [torch.autograd.grad(tenon.sample_points(image, points).sin().sum(), image)[0] for _ in range(20)]
    assert all(torch.equal(gradients[0], other) for other in gradients)


def test_no_points_and_odd_points(device):
    image = torch.randn(4, 5, 6, device=device, requires_grad=True)
    none = tenon.sample_patches(image, torch.zeros(0, 2, dtype=torch.int64, device=device), 3)
    assert none.shape == (0, 4, 3, 3) and not torch.autograd.grad(none.sum(), image)[0].any()
    points = torch.tensor([[torch.nan, 99], [torch.inf, 1], [1, -1e30], [2, 1]], device=device)
    got = tenon.sample_points(image, points)
    assert got[0].isnan().all() and not got[1:3].any() and torch.equal(got[3], image[:, 1, 2])


def test_misuse_is_named(device):
    image, points = torch.zeros(1, 2, 3, 3, device=device), torch.zeros(1, 4, 2, device=device)
    for wrong, message in [
        (points[..., :1], r"points has shape \[1, 4, 1\]"),
        (points.double(), "points is float64"),
        (points[0], r"it must be \[N, P, 2\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            tenon.sample_points(image, wrong)
    with pytest.raises(RuntimeError, match="the patch size is 0"):
        tenon.sample_patches(image, points, 0)
