"""ALIKED written plainly, on PyTorch and torchvision, with the dense feature map."""

import torch
from torch import Tensor
from torch.nn import functional as fn
from torchvision.ops import deform_conv2d

Weights = dict[str, Tensor]


def random_weights() -> Weights:
    """With the names and shapes of ALIKED-t16."""
    shapes: dict[str, tuple[int, ...]] = {"desc_head.agg_weights": (16, 64, 64)}

    def add(name: str, outputs: int, inputs: int, kernel: int, bias: bool = False) -> None:
        shapes.update(
            {f"{name}.weight": (outputs, inputs, kernel, kernel)} | ({f"{name}.bias": (outputs,)} if bias else {})
        )

    for level, (before, width) in enumerate([(3, 8), (8, 16), (16, 32), (32, 64)], 1):
        for index, inputs in ((1, before), (2, width)):
            add(f"block{level}.conv{index}{'.regular_conv' * (level > 2)}", width, inputs, 3)
            add(f"block{level}.conv{index}.offset_conv", 18, inputs, 3, True)
            shapes.update(
                {
                    f"block{level}.bn{index}.{part}": (width,)
                    for part in ("weight", "bias", "running_mean", "running_var")
                }
            )
        add(f"block{level}.downsample", width, before, 1, True)
        add(f"conv{level}", 16, width, 1)
    for index, sizes in enumerate([(8, 64, 1), (4, 8, 3), (4, 4, 3), (1, 4, 3)]):
        add(f"score_head.{2 * index}", *sizes)
    add("desc_head.offset_conv.0", 32, 64, 3, True)
    add("desc_head.offset_conv.2", 32, 32, 1, True)
    add("desc_head.sf_conv", 64, 64, 1)
    weights = {
        name: torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5 / (10 if len(shape) == 1 else 1)
        for name, shape in shapes.items()
    }
    return {name: x + 1 if ".bn" in name and name.endswith(("weight", "var")) else x for name, x in weights.items()}


def convolve(w: Weights, name: str, x: Tensor) -> Tensor:
    return fn.conv2d(x, w[f"{name}.weight"], w.get(f"{name}.bias"), padding=w[f"{name}.weight"].shape[2] // 2)


def normalised(w: Weights, level: int, index: int, x: Tensor) -> Tensor:
    name, limit = f"block{level}.conv{index}", max(x.shape[2:]) / 4
    if level > 2:
        x = deform_conv2d(
            x,
            convolve(w, f"{name}.offset_conv", x).clamp(-limit, limit),
            w[f"{name}.regular_conv.weight"],
            padding=(1, 1),
        )
    else:
        x = convolve(w, name, x)
    mean, variance, gamma, beta = (
        w[f"block{level}.bn{index}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
    )
    return fn.batch_norm(x, mean, variance, gamma, beta)


def dense_maps(w: Weights, image: Tensor) -> tuple[Tensor, Tensor]:
    height, width = image.shape[1:]
    rows, columns = -height % 32, -width % 32
    x = fn.pad(image[None], [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2], "replicate")
    size, levels = x.shape[2:], []
    for level, pool in enumerate([1, 2, 4, 4], 1):
        x = fn.avg_pool2d(x, pool) if level > 1 else x
        main = normalised(w, level, 2, fn.selu(normalised(w, level, 1, x)))
        x = fn.selu(main + convolve(w, f"block{level}.downsample", x) if level > 1 else main)
        levels.append(fn.selu(convolve(w, f"conv{level}", x)))
    x = torch.cat(
        [levels[0], *(fn.interpolate(small, size, mode="bilinear", align_corners=True) for small in levels[1:])], 1
    )
    del levels
    scores = convolve(w, "score_head.0", x)
    for index in (2, 4, 6):
        scores = convolve(w, f"score_head.{index}", fn.selu(scores))
    crop = (..., slice(rows // 2, rows // 2 + height), slice(columns // 2, columns // 2 + width))
    return scores.sigmoid()[crop], fn.normalize(x)[crop]


def sample(image: Tensor, points: Tensor) -> Tensor:
    """[N, P, 2] to [N, P, C]."""
    grid = 2 * points / points.new_tensor([image.shape[3] - 1, image.shape[2] - 1]) - 1
    return fn.grid_sample(image, grid[None], align_corners=True)[0].permute(1, 2, 0)


def square(radius: int, device: torch.device) -> Tensor:
    steps = torch.arange(-radius, radius + 1, device=device)
    return torch.cartesian_prod(steps, steps).flip(1)


def detect(scores: Tensor) -> Tensor:
    marked = scores == fn.max_pool2d(scores, 5, 1, 2)
    for _ in range(2):
        covered = fn.max_pool2d(marked.float(), 5, 1, 2) > 0
        rest = scores.masked_fill(covered, 0)
        marked |= ~covered & (rest == fn.max_pool2d(rest, 5, 1, 2))
    inner = (scores * marked)[0, 0, 2:-2, 2:-2]
    pixels = (inner > 0.2).nonzero()
    pixels = pixels if len(pixels) else (inner > scores.mean()).nonzero()
    if len(pixels) > 5000:
        pixels = pixels[inner[pixels.unbind(1)].topk(5000).indices]
    pixels, shifts = pixels.flip(1) + 2, square(2, scores.device)
    x, y = (pixels[:, None] + shifts).unbind(2)
    return pixels + (scores[0, 0, y, x] / 0.1).softmax(1) @ shifts.float()


@torch.inference_mode()
def extract(w: Weights, image: Tensor) -> dict[str, Tensor]:
    scores, features = dense_maps(w, image)
    keypoints, limit = detect(scores), max(image.shape[1:]) / 4
    patches = sample(features, keypoints.floor()[:, None] + square(1, image.device)).transpose(1, 2).flatten(1)
    hidden = fn.selu(
        fn.linear(patches, w["desc_head.offset_conv.0.weight"].flatten(1), w["desc_head.offset_conv.0.bias"])
    )
    offsets = fn.linear(
        hidden, w["desc_head.offset_conv.2.weight"].flatten(1), w["desc_head.offset_conv.2.bias"]
    ).clamp(-limit, limit)
    samples = sample(features, keypoints[:, None] + offsets.unflatten(1, (2, -1)).transpose(1, 2))
    raw = fn.selu(fn.linear(samples, w["desc_head.sf_conv.weight"].flatten(1))).flatten(1) @ w[
        "desc_head.agg_weights"
    ].flatten(0, 1)
    return {
        "keypoints": keypoints,
        "scores": sample(scores, keypoints[:, None]).flatten(),
        "descriptors": fn.normalize(raw),
    }
