"""deform_conv2d against torchvision on the GPU, and against ONNX Runtime and a plain convolution on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import tenon
import torch
import torchvision
from measure import Run, Work, total_bytes, wall_times
from tables import Row, Table
from torch import Tensor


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
    kernel: int = 3
    stride: int = 1

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.outputs, -(-self.height // self.stride), -(-self.width // self.stride)

    def tensors(self, run: Run) -> dict[str, Tensor]:
        size, taps = self.output_shape[2:], self.kernel**2 * self.offset_groups
        draw = partial(torch.randn, device=run.device)
        tensors = {
            "input": draw(self.batch, self.channels, self.height, self.width),
            "offset": 2 * draw(self.batch, 2 * taps, *size),
            "weight": draw(self.outputs, self.channels // self.groups, self.kernel, self.kernel) / 24,
        }
        if self.masked:
            tensors["mask"] = draw(self.batch, taps, *size).sigmoid()
        return {name: tensor.to(run.dtype) for name, tensor in tensors.items()}

    def call(self, package: Any, tensors: dict[str, Tensor]) -> Callable[[], Tensor]:
        return partial(package.deform_conv2d, **tensors, stride=(self.stride,) * 2, padding=(self.kernel // 2,) * 2)

    def plain_call(self, tensors: dict[str, Tensor]) -> Work:
        return partial(
            torch.conv2d, tensors["input"], tensors["weight"], None, self.stride, self.kernel // 2, 1, self.groups
        )

    def floor(self, run: Run, tensors: dict[str, Tensor], backward: bool = False) -> float:
        outputs = torch.Size(self.output_shape).numel()
        moved = total_bytes(tensors.values()) + outputs * run.dtype.itemsize
        return run.floor(2 * outputs * tensors["weight"][0].numel(), moved) * (3 if backward else 1)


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
GROUPED = [
    Case("depthwise", 8, 128, 128, 56, 56, 8, groups=128),
    Case("depthwise, 64 images", 64, 128, 128, 56, 56, 8, groups=128),
    Case("resnext", 2, 512, 512, 50, 84, groups=32),
]


def onnx_runtime_call(case: Case, tensors: dict[str, Tensor]) -> Callable[[], Tensor]:
    import onnxruntime
    from onnx import TensorProto, helper

    names = ["input", "weight", "offset", "", "mask"][: 5 if case.masked else 3]
    settings: dict[str, Any] = {"pads": [case.kernel // 2] * 4, "strides": [case.stride] * 2, "group": case.groups}
    node = helper.make_node("DeformConv", names, ["output"], offset_group=case.offset_groups, **settings)
    describe = partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT, shape=None)
    graph = helper.make_graph([node], case.name, [describe(name) for name in tensors], [describe("output")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin through the others' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {name: tensor.numpy() for name, tensor in tensors.items()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def compare(run: Run, table: Table, case: Case, time: Callable[..., list[float]]) -> Row:
    tensors = case.tensors(run)
    ours = case.call(tenon, tensors)
    peers: dict[str, Work]
    if run.on_gpu:
        exact = case.call(torchvision.ops, {key: value.double() for key, value in tensors.items()})
        run.check(case.name, ours(), exact())
        peers = {"torchvision": case.call(torchvision.ops, tensors)}
    else:
        theirs = onnx_runtime_call(case, tensors)
        # The peer adds offsets to pixel indices in float32, which costs it the last digit of the tolerance.
        run.check(case.name, ours(), theirs().double(), 1e-4)
        peers = {"ONNX Runtime": theirs, "Plain convolution": case.plain_call(tensors)}
    own_time, *others = time(ours, *peers.values())
    return Row(table, case.name, own_time, dict(zip(peers, others, strict=True)), case.floor(run, tensors))


def rows(run: Run) -> Iterator[Row]:
    if not run.on_gpu:
        for threads, label in ((1, "one thread"), (2, "two threads")):
            torch.set_num_threads(threads)
            table = Table(f"Deformable layers on {label}, wall time", mean=True)
            yield from (compare(run, table, case, wall_times) for case in SMALL + LARGE)
        return
    if run.precision == "fp32":
        table = Table("Small deformable layers from Python, wall time", mean=True)
        yield from (compare(run, table, case, wall_times) for case in SMALL)
    for kind, cases in (("Large", LARGE), ("Small", SMALL), ("Grouped", GROUPED)):
        table = Table(f"{kind} deformable layers, kernel time", mean=True)
        yield from (compare(run, table, case, run.times) for case in cases)
