import inspect
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import tenon
import torch
import torchvision
from closeness import TOLERANCES, assert_close
from safetensors.torch import load_file


def layer(device, dtype=torch.float32, batch=2, channels=12, outputs=10, size=(9, 11), groups=1, offset_groups=1):
    """A masked 3x3 layer with padding 1, as keyword arguments."""
    tensors = {
        "input": torch.randn(batch, channels, *size),
        "offset": 2 * torch.randn(batch, 18 * offset_groups, *size),
        "weight": torch.randn(outputs, channels // groups, 3, 3) / channels**0.5,
        "bias": torch.randn(outputs),
        "mask": torch.rand(batch, 9 * offset_groups, *size),
    }
    return {name: tensor.to(device, dtype) for name, tensor in tensors.items()} | {"padding": 1}


def torchvision_in_float64(arguments):
    exact = {name: value.cpu().double() if torch.is_tensor(value) else value for name, value in arguments.items()}
    return torchvision.ops.deform_conv2d(**exact)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [{}, {"groups": 2, "offset_groups": 3}, {"groups": 12, "outputs": 12}, {"batch": 33}])
def test_matches_torchvision(device, dtype, shape):
    arguments = layer(device, dtype, **shape)
    assert_close(tenon.deform_conv2d(**arguments), torchvision_in_float64(arguments))


def test_stride_dilation_and_an_overhanging_window_match_torchvision(device):
    strided = layer(device, size=(4, 4)) | {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1)}
    strided["input"] = torch.randn(2, 12, 9, 8, device=device)
    overhanging = layer(device, size=(1, 1)) | {"stride": 2, "padding": 0}
    overhanging["input"] = torch.randn(2, 12, 2, 2, device=device)
    for arguments in (strided, overhanging):
        assert_close(tenon.deform_conv2d(**arguments), torchvision_in_float64(arguments))


def test_an_empty_batch_gives_an_empty_result(device):
    assert tenon.deform_conv2d(**layer(device, batch=0)).shape == (0, 10, 9, 11)


def test_onnx_node_cases(device):
    from onnx.backend.test.case import node
    from onnx.helper import get_attribute_value

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import onnx.backend.test.case.node.deformconv  # noqa: F401  (importing it generates its cases)
    cases = [case for case in node._NodeTestCases if "deform_conv" in case.name]
    assert len(cases) >= 4
    for case in cases:
        pads = {a.name: get_attribute_value(a) for a in case.model.graph.node[0].attribute}["pads"]
        ((inputs, (expected,)),) = case.data_sets
        x, weight, offset, bias, mask = [torch.tensor(array, device=device) for array in inputs] + [None] * (
            5 - len(inputs)
        )
        assert_close(tenon.deform_conv2d(x, offset, weight, bias, padding=pads, mask=mask), torch.tensor(expected))


def test_padding_may_differ_per_side(device):
    arguments = layer(device) | {"padding": (0, 2, 2, 0)}
    padded = arguments | {"input": torch.nn.functional.pad(arguments["input"], (2, 0, 0, 2)), "padding": 0}
    assert_close(tenon.deform_conv2d(**arguments), torchvision_in_float64(padded))


@pytest.mark.parametrize("name", ["block3.conv1", "block3.conv2", "block4.conv1", "block4.conv2"])
def test_reproduces_aliked(device, data, name):
    golden = load_file(data(f"aliked/golden/tum_a_{name}.safetensors"), device=str(device))
    got = tenon.deform_conv2d(golden["input"], golden["offset"], golden["weight"], padding=1)
    assert (got - golden["output"]).abs().max() <= 1e-4


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "selu", "silu"])
def test_the_epilogue_is_fused(device, activation):
    arguments = layer(device, torch.float16)
    arguments["offset"] = arguments["offset"].float() + 1e-4
    scale, residual = torch.randn(10, device=device), torch.randn(2, 10, 9, 11, device=device).half()
    got = tenon.deform_conv2d(**arguments, scale=scale, residual=residual, activation=activation)
    sums = torchvision_in_float64(arguments | {"bias": None}).to(device)
    expected = sums * scale[:, None, None] + arguments["bias"][:, None, None] + residual
    assert_close(got, getattr(torch.nn.functional, activation)(expected))


def test_channels_last_stays_channels_last(device):
    arguments = layer(device)
    arguments["input"] = arguments["input"].contiguous(memory_format=torch.channels_last)
    got = tenon.deform_conv2d(**arguments)
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert_close(got, torchvision_in_float64(arguments))


def test_signatures_and_initial_values_are_torchvisions(device):
    for name in ("deform_conv2d", "DeformConv2d"):
        ours, theirs = (inspect.signature(getattr(package, name)).parameters for package in (tenon, torchvision.ops))
        assert [(p.name, p.default) for p in ours.values()][: len(theirs)] == [
            (p.name, p.default) for p in theirs.values()
        ]
    modules = []
    for package in (tenon, torchvision.ops):
        torch.manual_seed(1)
        modules.append(package.DeformConv2d(12, 10, 3, padding=1, groups=2).to(device, torch.float64))
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=1e-7)
    modules[0].load_state_dict(modules[1].state_dict())
    arguments = layer(device, torch.float64)
    assert_close(*(module(arguments["input"], arguments["offset"], arguments["mask"]) for module in modules))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": 0}, r"stride is \[0, 0\]"),
        ({"padding": (1, 1, 1)}, r"padding is \[1, 1, 1\]"),
        ({"offset": torch.zeros(2, 0, 9, 11)}, "offset has 0 channels"),
        ({"offset": torch.zeros(2, 18, 10, 12)}, r"offset has shape \[2, 18, 10, 12\]"),
        ({"weight": torch.zeros(10, 5, 3, 3)}, "input has 12 channels"),
        ({"weight": torch.zeros(10, 12, 3)}, r"weight has shape \[10, 12, 3\]"),
        ({"mask": torch.zeros(2, 9, 9, 11, dtype=torch.bool)}, "mask has the type torch.bool"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(RuntimeError, match=message):
        tenon.deform_conv2d(**layer("cpu") | change)


def test_gpu_a_tensor_left_on_the_cpu_is_named(cuda):
    with pytest.raises(RuntimeError, match="weight is on the CPU but input is on GPU 0"):
        tenon.deform_conv2d(**layer(cuda) | {"weight": torch.zeros(10, 12, 3, 3)})


def test_gpu_follows_the_matmul_tf32_setting(cuda, monkeypatch):
    arguments = layer(cuda, channels=64)
    expected, exact = torchvision_in_float64(arguments), tenon.deform_conv2d(**arguments)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    rounded = tenon.deform_conv2d(**arguments)
    assert_close(exact, expected)
    assert_close(rounded, expected, 1e-3)
    assert not torch.equal(exact, rounded)


def test_gpu_eight_threads_each_run_on_their_own_stream(cuda):
    arguments = layer(cuda)
    expected = torchvision_in_float64(arguments | {"bias": None})

    def work(factor):
        with torch.cuda.stream(torch.cuda.Stream()):
            # The input is right only after a long wait on this stream.
            late = torch.zeros_like(arguments["input"])
            torch.cuda._sleep(20_000_000)
            late += factor * arguments["input"]
            return tenon.deform_conv2d(**arguments | {"input": late, "bias": None}).cpu()

    with ThreadPoolExecutor(8) as pool:
        for factor, got in enumerate(pool.map(work, range(1, 9)), 1):
            assert_close(got, factor * expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_gpu_replays_in_a_graph(cuda, dtype):
    # In float64 this is large enough to want cuBLAS, whose handle cannot be made during a capture.
    arguments = layer(cuda, dtype, channels=128, outputs=128, size=(32, 32))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = tenon.deform_conv2d(**arguments)
    arguments["input"].normal_()
    graph.replay()
    assert_close(got, torchvision_in_float64(arguments))


def test_gpu_float64_uses_the_cublas_of_pytorch_and_maps_no_other(cuda):
    arguments = layer(cuda, torch.float64, channels=128, outputs=128, size=(32, 32))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        assert_close(tenon.deform_conv2d(**arguments), torchvision_in_float64(arguments))
    kernels = " ".join(event.key for event in profile.key_averages())
    assert "gemm" in kernels and "plain_product" not in kernels
    with open("/proc/self/maps") as maps:
        assert len({line.split()[-1] for line in maps if "libcublas.so" in line}) == 1


def test_the_module_can_be_scripted():
    layer, input, offset = tenon.DeformConv2d(4, 6, 3, padding=1), torch.randn(1, 4, 5, 6), torch.randn(1, 18, 5, 6)
    assert torch.equal(torch.jit.script(layer)(input, offset), layer(input, offset))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("step", [1, 2])
def test_every_finite_float16_passes_through_the_cpu_unchanged(layout, step):
    halves = torch.arange(2**16, dtype=torch.int32).short().view(torch.float16).nan_to_num(0, 0, 0)
    input = halves.repeat(2)[: 131 * 4 * 133].view(1, 131, 4, 133).repeat_interleave(step, 3)
    input = input.contiguous(memory_format=layout)[..., ::step]
    got = tenon.deform_conv2d(input, torch.zeros(1, 2, 4, 133), torch.eye(131).half()[..., None, None])
    assert torch.equal(got, input)
