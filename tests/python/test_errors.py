import pickle

import pytest
import tenon
import torch
from test_deform import layer


def status_of(work):
    with pytest.raises(tenon.Error) as caught:
        work()
    assert pickle.loads(pickle.dumps(caught.value)).status == caught.value.status
    return caught.value.status


def test_an_error_keeps_its_status(device):
    arguments = layer(device)
    assert status_of(lambda: tenon.deform_conv2d(**arguments, stride=0)) == tenon.Status.INVALID_ARGUMENT
    assert (
        status_of(lambda: torch.ops.tenon.deform_conv2d(**arguments | {"padding": [0]}))
        == tenon.Status.INVALID_ARGUMENT
    )
    assert (
        status_of(lambda: tenon.deform_conv2d(**arguments | {"mask": arguments["mask"] > 0}))
        == tenon.Status.UNSUPPORTED
    )
    found = tenon.match(*[torch.ones(2, 2, device=device, requires_grad=True)] * 2)
    assert status_of(found.distances.sum().backward) == tenon.Status.UNSUPPORTED


def test_a_workspace_that_does_not_fit_is_out_of_memory(device):
    one = torch.zeros(1, device=device)
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        tenon.cdist(one.expand(1 << 20, 1 << 22), one.expand(1, 1 << 22))
    assert caught.value.status == tenon.Status.OUT_OF_MEMORY
    assert tenon.cdist(one[None], one[None] + 2).item() == 2


def test_gpu_workspaces_come_from_pytorchs_allocator(cuda):
    arguments = layer(cuda, channels=64, size=(64, 64))
    output = tenon.deform_conv2d(**arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tenon.deform_conv2d(**arguments)
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before > output.nbytes + arguments["input"].nbytes
