import pytest
import tenon
import torch
import torchvision
from closeness import TOLERANCES, assert_close
from test_deform import layer
from torch import nn

NAMES = ["input", "offset", "weight", "mask", "bias"]


def tracked(arguments):
    return [arguments[name].requires_grad_() for name in NAMES]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("offsets", [torch.clone, torch.zeros_like, torch.round], ids=["random", "zero", "whole"])
def test_gradients_match_torchvision(device, dtype, offsets):
    arguments = layer(device, dtype, groups=2, offset_groups=3)
    arguments["offset"] = offsets(arguments["offset"])
    exact = arguments | {name: arguments[name].cpu().double().clone() for name in NAMES}
    incoming, inputs, exact_inputs = torch.randn(2, 10, 9, 11).to(dtype), tracked(arguments), tracked(exact)
    got = torch.autograd.grad(tenon.deform_conv2d(**arguments), inputs, incoming.to(device))
    expected = torch.autograd.grad(torchvision.ops.deform_conv2d(**exact), exact_inputs, incoming.double())
    for gradient, reference in zip(got, expected, strict=True):
        assert gradient.dtype == dtype
        assert_close(gradient, reference)


@pytest.mark.parametrize("activation", ["none", "selu"])
def test_gradcheck_with_the_epilogue(device, activation):
    arguments = layer(device, torch.float64, batch=1, channels=4, outputs=2, size=(3, 4), groups=2)
    extra = {
        name: torch.randn(shape).to(arguments["input"]) for name, shape in (("scale", 2), ("residual", (1, 2, 3, 4)))
    }

    def forward(*values):
        return tenon.deform_conv2d(**dict(zip([*NAMES, *extra], values, strict=True)), padding=1, activation=activation)

    inputs = [*tracked(arguments), *(x.requires_grad_() for x in extra.values())]
    assert torch.autograd.gradcheck(forward, inputs, nondet_tol=1e-12)
    with torch.no_grad():
        fused = forward(*inputs)
    assert_close(forward(*inputs), fused)


def test_a_placeholder_mask_that_requires_a_gradient_is_ignored(device):
    arguments = layer(device) | {"mask": torch.zeros(2, 1, device=device)}
    inputs = tracked(arguments)
    tenon.deform_conv2d(**arguments).sum().backward()
    assert [x.grad is None for x in inputs] == [False, False, False, True, False]


def test_a_second_derivative_fails_clearly(device):
    arguments = layer(device)
    inputs = tracked(arguments)
    gradients = torch.autograd.grad(tenon.deform_conv2d(**arguments).sum(), inputs, create_graph=True)
    with pytest.raises(RuntimeError, match="the gradient of deform_conv2d has no gradient"):
        gradients[0].sum().backward()


def test_follows_the_deterministic_setting(device, deterministic):
    arguments = layer(device, channels=32, size=(40, 40))
    inputs = tracked(arguments)
    output = tenon.deform_conv2d(**arguments)
    first, *others = (torch.autograd.grad(output, inputs, output.detach(), retain_graph=True) for _ in range(100))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


class Net(nn.Module):
    def __init__(self, package):
        super().__init__()
        self.offsets, self.conv, self.head = (
            nn.Conv2d(6, 27, 3, padding=1),
            package.DeformConv2d(6, 8, 3, padding=1),
            nn.Conv2d(8, 2, 1),
        )
        nn.init.zeros_(self.offsets.weight)
        nn.init.zeros_(self.offsets.bias)

    def forward(self, x):
        shifts = self.offsets(x)
        return self.head(self.conv(x, shifts[:, :18], shifts[:, 18:].sigmoid()).relu())


def test_twenty_steps_follow_torchvisions_losses(device, twenty_losses):
    x, target = (torch.randn(2, channels, 12, 13, dtype=torch.float64, device=device) for channels in (6, 2))
    theirs, ours = Net(torchvision.ops).to(x), Net(tenon).to(x)
    ours.load_state_dict(theirs.state_dict())
    got, expected = (twenty_losses(net, lambda net: (net(x) - target).square().mean()) for net in (ours, theirs))
    assert got == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_keeps_the_inputs_type(device, dtype):
    arguments = layer(device)
    large = arguments | {"input": arguments["input"] * 3e4}
    half = arguments | {"input": arguments["input"].to(dtype)}
    with torch.autocast(device.type, dtype):
        wide, narrow = (
            tenon.deform_conv2d(**large),
            tenon.deform_conv2d(**half | {"weight": half["weight"].requires_grad_()}),
        )
    assert torch.equal(wide, tenon.deform_conv2d(**large))
    assert torch.equal(narrow, tenon.deform_conv2d(**half | {"weight": half["weight"].to(dtype)}))
    # The float32 weight's gradient is past float16's range.
    (gradient,) = torch.autograd.grad(narrow, half["weight"], torch.full_like(narrow, 2.0**14))
    exact = {name: half[name].detach().cpu().double().requires_grad_() for name in NAMES}
    (expected,) = torch.autograd.grad(torchvision.ops.deform_conv2d(**exact, padding=1).sum() * 2**14, exact["weight"])
    assert gradient.dtype == torch.float32 and expected.abs().max() > 65504
    assert_close(gradient, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck(device, layout):
    arguments = layer(device) | {"padding": [1, 1], "activation": "relu"}
    arguments["input"] = arguments["input"].contiguous(memory_format=layout)
    torch.library.opcheck(torch.ops.tenon.deform_conv2d.default, (), arguments)
    tracked(arguments)
    torch.library.opcheck(torch.ops.tenon.deform_conv2d.default, (), arguments)


@pytest.mark.filterwarnings("ignore")
def test_compiles_without_a_graph_break(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    net = Net(tenon).to(device)
    nn.init.normal_(net.offsets.weight, std=0.1)
    compiled = torch.compile(net, fullgraph=True, dynamic=True)
    for x in (torch.randn(2, 6, *size, device=device) for size in ((12, 13), (7, 9))):
        got, expected = (torch.autograd.grad(each(x).square().sum(), net.parameters()) for each in (compiled, net))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
