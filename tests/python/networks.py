"""Networks as their authors write them, for either spconv package."""

import torch
from torch import nn


def trained(model):
    """With statistics and scales that matter."""
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm1d)):
        norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.1, 0.5)
        norm.weight.data.uniform_(0.5, 1.5), norm.bias.data.normal_(0, 0.1)
    return model.eval()


def block(package, layer):
    return package.SparseSequential(layer, nn.BatchNorm1d(layer.out_channels, eps=1e-3), nn.ReLU(inplace=True))


def residual(package, channels, key):
    class Residual(package.SparseModule):
        def __init__(self):
            super().__init__()
            self.first = block(package, package.SubMConv3d(channels, channels, 3, indice_key=key))
            self.second, self.norm = package.SubMConv3d(channels, channels, 3, indice_key=key), nn.BatchNorm1d(channels)

        def forward(self, x):
            y = self.second(self.first(x))
            features = self.norm(y.features)
            features += x.features
            return y.replace_feature(torch.relu(features))

    return Residual()


class Backbone(nn.Module):
    """SECOND's, or with `residuals` CenterPoint's."""

    def __init__(self, package, shape, residuals):
        super().__init__()
        self.package, self.shape = package, shape
        widths = [16, 32, 64, 128 if residuals else 64]
        layers = [block(package, package.SubMConv3d(4, 16, 3, bias=False, indice_key="0"))]
        for level, width in enumerate(widths):
            if level > 0:
                padding = (0, 1, 1) if level == 3 else 1
                layers.append(block(package, package.SparseConv3d(widths[level - 1], width, 3, 2, padding, bias=False)))
            for _ in range(2 if residuals or level > 0 else 1):
                plain = package.SubMConv3d(width, width, 3, bias=False, indice_key=str(level))
                layers.append(residual(package, width, str(level)) if residuals else block(package, plain))
        layers.append(block(package, package.SparseConv3d(widths[-1], 128, (3, 1, 1), (2, 1, 1), bias=False)))
        self.layers = package.SparseSequential(*layers)

    def forward(self, features, indices):
        batch_size = int(indices[:, 0].max().item()) + 1
        dense = self.layers(self.package.SparseConvTensor(features, indices.int(), self.shape, batch_size)).dense()
        n, c, d, h, w = dense.shape
        return dense.view(n, c * d, h, w)


class UNet(nn.Module):
    def __init__(self, package, shape):
        super().__init__()
        self.package, self.shape = package, shape
        self.stem = block(package, package.SubMConv3d(4, 16, 3, indice_key="0"))
        self.down = nn.ModuleList(
            block(package, package.SparseConv3d(c, 2 * c, 2, 2, indice_key=f"d{c}")) for c in (16, 32)
        )
        self.middle = residual(package, 64, "2")
        self.up = nn.ModuleList(block(package, package.SparseInverseConv3d(2 * c, c, 2, f"d{c}")) for c in (32, 16))
        self.mix = nn.ModuleList(block(package, package.SubMConv3d(2 * c, c, 3, indice_key=f"u{c}")) for c in (32, 16))
        self.head = nn.Linear(16, 5)

    def forward(self, features, indices):
        skips = [self.stem(self.package.SparseConvTensor(features, indices, self.shape, int(indices[:, 0].max()) + 1))]
        for down in self.down:
            skips.append(down(skips[-1]))
        x = self.middle(skips.pop())
        for up, mix in zip(self.up, self.mix, strict=True):
            x = up(x)
            x = mix(x.replace_feature(torch.cat([x.features, skips.pop().features], dim=1)))
        return self.head(x.features)


ACTIVATIONS = [
    *(nn.LeakyReLU(0.2), nn.SELU(), nn.SiLU(), nn.Sigmoid(), nn.Tanh(), nn.GELU(), nn.GELU("tanh"), nn.ELU(0.7)),
    *(nn.ReLU6(), nn.Hardtanh(-0.1, 0.2), nn.Hardswish(), nn.Softplus(), nn.Mish()),
]


class Everything(nn.Module):
    """Each operator of the file format. tests/formats/network-v1.onnx holds it."""

    SHAPE = (8, 8, 8)

    def __init__(self, package):
        super().__init__()
        self.package = package
        self.stem = package.SparseSequential(
            nn.BatchNorm1d(3), package.SubMConv3d(3, 4, (1, 3, 3), dilation=2), nn.Dropout()
        )
        self.down, self.shortcut = (
            package.SparseConv3d(4, 4, 2, 2, groups=2, indice_key="d"),
            package.SparseAvgPool3d(2),
        )
        self.back, self.grow = (
            package.SparseInverseConv3d(4, 4, 2, "d"),
            package.SparseConvTranspose3d(4, 2, (1, 1, 2), (1, 1, 2)),
        )
        self.one_tap, self.pool = package.SubMConv3d(4, 4, 1, act_type="Sigmoid"), package.SparseMaxPool3d(3, 2, 1)
        self.activations, self.overall = nn.ModuleList(ACTIVATIONS), package.SparseGlobalMaxPool()
        self.head = nn.Linear(4 * len(ACTIVATIONS), 2)

    def forward(self, features, indices, batch_size):
        x = self.stem(self.package.SparseConvTensor(features, indices, self.SHAPE, batch_size))
        low = self.down(x) + self.shortcut(x)
        y = self.one_tap(self.back(low), x)
        return {
            "scores": self.head(
                torch.cat([activation(x.features + y.features) for activation in self.activations], -1)
            ),
            "grown": self.grow(low),
            "map": self.pool(y).dense(False).permute(0, 4, 1, 3, 2).reshape(batch_size, -1, 4, 4).transpose(2, 3),
            "overall": self.overall(y),
        }


def random_sites(rows, shape=Everything.SHAPE, batch_size=2, channels=3, seed=0):
    generator, sizes = torch.Generator().manual_seed(seed), (batch_size, *shape)
    cells = torch.randperm(torch.Size(sizes).numel(), generator=generator)[:rows]
    return torch.randn(rows, channels, generator=generator), torch.stack(torch.unravel_index(cells, sizes), 1).int()
