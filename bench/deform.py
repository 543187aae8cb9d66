"""deform_conv2d against torchvision on the GPU, and against ONNX Runtime on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tenon
import torch
import torchvision
from measure import (
    PRECISIONS,
    TOLERANCES,
    Table,
    Work,
    check,
    command_line,
    figures,
    kernel_time,
    kernel_times,
    mean_ratio,
    precision,
    wall_time,
)


class Case(NamedTuple):
    name: str
    batch: int
    channels: int
    outputs: int
    height: int
    width: int
    offset_groups: int = 1
    masked: bool = True
    groups: int = 1

    def tensors(self, device: str, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        size, taps = (self.height, self.width), 9 * self.offset_groups
        draw = partial(torch.randn, device=device)
        tensors = {
            "input": draw(self.batch, self.channels, *size),
            "offset": 2 * draw(self.batch, 2 * taps, *size),
            "weight": draw(self.outputs, self.channels // self.groups, 3, 3) / 24,
        }
        if self.masked:
            tensors["mask"] = draw(self.batch, taps, *size).sigmoid()
        return {name: tensor.to(dtype) for name, tensor in tensors.items()}


SMALL = [
    Case("aliked-3a", 1, 32, 64, 48, 156, masked=False),
    Case("aliked-3b", 1, 64, 64, 48, 156, masked=False),
    Case("aliked-4a", 1, 64, 128, 12, 39, masked=False),
    Case("aliked-4b", 1, 128, 128, 12, 39, masked=False),
]
LARGE = [
    Case("resnet-c3", 2, 128, 128, 100, 168),
    Case("resnet-c4", 2, 256, 256, 50, 84),
    Case("resnet-c5", 2, 512, 512, 25, 42),
    Case("centernet", 16, 64, 64, 128, 128),
    Case("edvr", 5, 64, 64, 180, 320, 8),
    Case("basicvsr", 1, 128, 64, 180, 320, 16),
]
GROUPED = [Case("depthwise", 8, 128, 128, 56, 56, 8, groups=128), Case("resnext", 2, 512, 512, 50, 84, groups=32)]


def tenon_call(tensors: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
    input, offset, weight, mask = tensors["input"], tensors["offset"], tensors["weight"], tensors.get("mask")
    return lambda: tenon.deform_conv2d(input, offset, weight, padding=(1, 1), mask=mask)


def calls(case: Case, device: str, name: str) -> tuple[Work, Work]:
    """Tenon's call and torchvision's, once Tenon's result has been checked."""
    tensors = case.tensors(device, PRECISIONS[name])
    ours = tenon_call(tensors)
    exact = torchvision.ops.deform_conv2d(**{key: value.double() for key, value in tensors.items()}, padding=1)
    check(f"{case.name} {name}", ours(), exact, TOLERANCES[name])
    return ours, partial(torchvision.ops.deform_conv2d, **tensors, padding=(1, 1))


def on_gpu(kernels: bool) -> None:
    compare_wall(
        "Small cases, wall time from Python in µs, fp32",
        "torchvision",
        {c.name: calls(c, "cuda", "fp32") for c in SMALL},
    )
    for title, cases in (("Large", LARGE), ("Small", SMALL), ("Grouped", GROUPED)):
        table = Table(
            f"{title} cases, kernel time in µs, fp32 / tf32 / fp16", ["Case", "Tenon", "torchvision", "Ratio"]
        )
        ratios = []
        for case in cases:
            ours, theirs, parts = [], [], []
            for name in PRECISIONS:
                with precision(name):
                    own_call, peer_call = calls(case, "cuda", name)
                    parts.append(kernel_times(own_call))
                    ours.append(sum(parts[-1].values()))
                    theirs.append(kernel_time(peer_call, 3))
            ratios.append([peer / own for peer, own in zip(theirs, ours, strict=True)])
            table.row(case.name, figures(ours), figures(theirs), figures(ratios[-1]))
            if kernels:
                print("   ", "; ".join(f"{key} {value:.1f}" for part in parts for key, value in part.items()))
        table.row(
            "Geometric mean",
            "",
            "",
            figures(mean_ratio(column, [1] * len(cases)) for column in zip(*ratios, strict=True)),
        )


def compare_wall(title: str, peer: str, pairs: dict[str, tuple[Work, Work]]) -> None:
    table = Table(title, ["Case", "Tenon", peer, "Ratio"])
    ours, theirs = [], []
    for name, (own_call, peer_call) in pairs.items():
        ours.append(wall_time(own_call))
        theirs.append(wall_time(peer_call))
        table.row(name, figures(ours[-1:]), figures(theirs[-1:]), figures([theirs[-1] / ours[-1]]))
    table.row("Geometric mean", "", "", figures([mean_ratio(theirs, ours)]))


def cpu_calls(case: Case, threads: int) -> tuple[Work, Work]:
    import onnxruntime
    from onnx import TensorProto, helper

    tensors = case.tensors("cpu", torch.float32)
    names = ["input", "weight", "offset", "", "mask"][: 5 if case.masked else 3]
    node = helper.make_node(
        "DeformConv", names, ["output"], pads=[1] * 4, offset_group=case.offset_groups, group=case.groups
    )
    describe = partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT, shape=None)
    graph = helper.make_graph([node], case.name, [describe(name) for name in tensors], [describe("output")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    theirs = partial(session.run, None, {name: tensor.numpy() for name, tensor in tensors.items()})
    ours = tenon_call(tensors)
    # The peer adds offsets to pixel indices in float32, which costs it the last digit of the tolerance.
    check(case.name, ours(), torch.from_numpy(theirs()[0]).double(), 1e-4)
    return ours, theirs


def on_cpu() -> None:
    for threads in (1, 2):
        torch.set_num_threads(threads)
        pairs = {case.name: cpu_calls(case, threads) for case in SMALL + LARGE}
        compare_wall(f"CPU, {threads} thread(s), wall time in µs, fp32", "ONNX Runtime", pairs)


if __name__ == "__main__":
    arguments = command_line(__doc__).parse_args()
    if arguments.device == "gpu":
        on_gpu(arguments.kernels)
    else:
        on_cpu()
