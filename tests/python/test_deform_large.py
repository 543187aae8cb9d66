"""Sizes at which 32-bit indices overflow."""

import tenon
import torch
import torchvision
from closeness import assert_close


def test_batch_23_of_160_channels(device):
    input = torch.randn(23, 160, 256, 256, device=device)
    offset = 2 * torch.randn(23, 18, 256, 256, device=device)
    weight = torch.randn(160, 160, 3, 3, device=device) / 38
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    got = tenon.deform_conv2d(input, offset, weight, padding=1)
    if device.type == "cuda":
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 256 << 20
    for image in (0, 11, 22):
        # The top rows of an image need only the top of the input.
        top = input[image, None, :, :32].double(), offset[image, None, :, :32].double(), weight.double()
        assert_close(got[image, :, :8], torchvision.ops.deform_conv2d(*top, padding=1)[0, :, :8])


def test_batch_23_of_160_channels_backward(device):
    checked, size = [0, 22], (256, 256)
    shapes = (23, 160, *size), (23, 18, *size), (160, 160, 3, 3)
    inputs = [
        (torch.randn(shape, device=device) / scale).requires_grad_()
        for shape, scale in zip(shapes, (1, 1, 38), strict=True)
    ]
    # Only the top rows of two images count, so the reference can do without the rest.
    incoming = torch.zeros(shapes[0], device=device)
    incoming[checked, :, :2] = torch.randn(2, 160, 2, 256, device=device)
    got = torch.autograd.grad(tenon.deform_conv2d(*inputs, padding=1), inputs, incoming)
    top = [
        x.detach().double().requires_grad_()
        for x in (inputs[0][checked, :, :10], inputs[1][checked, :, :10], inputs[2])
    ]
    expected = torch.autograd.grad(
        torchvision.ops.deform_conv2d(*top, padding=1), top, incoming[checked, :, :10].double()
    )
    for gradient, reference in zip((got[0][checked, :, :10], got[1][checked, :, :10], got[2]), expected, strict=True):
        assert_close(gradient, reference)
    assert not got[0][1:22].any()


def test_an_input_and_an_output_of_more_than_2_to_the_31_elements(device):
    batch, size = 65, (1024, 1024)
    checked = [0, batch // 2, batch - 1]
    input = torch.zeros(batch, 32, *size, dtype=torch.float16, device=device)
    input[checked] = torch.randn(3, 32, *size, device=device).half()
    assert input.numel() > 2**31
    # A whole-pixel shift and a reversal of the channels are exact.
    offset = torch.tensor([1.0, 0.0], device=device).view(1, 2, 1, 1).expand(batch, 2, *size)
    weight = torch.eye(32, device=device).flip(0).view(32, 32, 1, 1).half()
    got = tenon.deform_conv2d(input.requires_grad_(), offset, weight)
    (back,) = torch.autograd.grad(got, input, got.detach())
    for index in checked:
        assert torch.equal(back[index, :, 1:], input[index, :, 1:]) and not back[index, :, 0].any()
        assert torch.equal(got[index, :, :-1], input[index, :, 1:].flip(0))
        assert not got[index, :, -1].any()
