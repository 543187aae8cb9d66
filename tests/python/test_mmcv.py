"""tenon.mmcv against dense convolution and torchvision, in mmcv's conventions."""

import pytest
import torch
import torchvision
from closeness import assert_close
from tenon import mmcv
from test_sparse import scene
from torch.nn.functional import conv3d


@pytest.mark.parametrize("kernel", [3, 2, (4, 1, 3)])
def test_a_submanifold_layer_is_padded_by_half_its_kernel(device, kernel):
    x, layer = scene(mmcv, device, dtype=torch.float64), mmcv.SubMConv3d(6, 4, kernel).to(device, torch.float64)
    inputs = [x.features.requires_grad_(), layer.weight]
    padding = [size // 2 for size in layer.kernel_size]
    dense = conv3d(x.dense(), layer.weight.permute(4, 3, 0, 1, 2), layer.bias, padding=padding)
    got, expected = layer(x).features, dense.movedim(1, -1)[x.indices.long().unbind(1)]
    assert_close(got, expected)
    for pair in zip(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (got, expected)), strict=True):
        assert_close(*pair)


def test_a_checkpoint_keeps_mmcvs_layout(device):
    x, layer = scene(mmcv, device, channels=3), mmcv.SparseConv3d(3, 3, 3, 2, bias=False).to(device)
    weight = torch.randn(3, 3, 3, 3, 3)
    layer.load_state_dict({"weight": weight})
    assert torch.equal(layer.state_dict()["weight"].cpu(), weight)
    assert_close(layer(x).dense(), conv3d(x.dense().cpu(), weight.permute(4, 3, 0, 1, 2), stride=2))


@pytest.mark.parametrize("kind", [mmcv.DeformConv2dPack, mmcv.ModulatedDeformConv2dPack])
def test_a_packed_layer_predicts_its_offsets(device, kind):
    model, x = kind(4, 6, 3, 2, 1, groups=2, deform_groups=2), torch.randn(2, 4, 9, 8)
    assert not model.conv_offset.weight.any()
    state = {name: torch.randn_like(x) / 4 for name, x in model.state_dict().items()}
    model.load_state_dict(state)
    predicted = torch.nn.functional.conv2d(x, state["conv_offset.weight"], state["conv_offset.bias"], 2, 1)
    mask = predicted[:, 36:].sigmoid() if kind is mmcv.ModulatedDeformConv2dPack else None
    parameters = state["weight"], state.get("bias")
    expected = torchvision.ops.deform_conv2d(x, predicted[:, :36], *parameters, 2, 1, mask=mask)
    assert_close(model.to(device, torch.float64)(x.to(device, torch.float64)).float(), expected)


def test_what_mmcv_would_compute_differently_is_refused():
    with pytest.raises(ValueError, match="off centre"):
        mmcv.SubMConv3d(2, 2, 3, dilation=2)
    with pytest.raises(ValueError, match="need 4 and 36 channels"):
        mmcv.deform_conv2d(torch.ones(1, 4, 5, 5), torch.ones(1, 18, 3, 3), torch.ones(2, 4, 3, 3), deform_groups=2)
