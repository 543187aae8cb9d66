import os
from pathlib import Path

import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")


def pytest_itemcollected(item):
    if "cuda" in item.fixturenames or ("device" in item.fixturenames and item.callspec.params["device"] == "gpu"):
        item.add_marker("gpu")


def pytest_collection_modifyitems(items):
    # These use every core, so they go last, when nothing runs beside them.
    items.sort(key=lambda item: item.path.stem.endswith("_large"))


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("TENON_REQUIRE_GPU") else pytest.skip)("needs a GPU")
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "gpu" else torch.device("cpu")


@pytest.fixture
def data():
    """Finds a file of the real data, or skips the test."""

    def find(name):
        path = Path(os.environ.get("TENON_DATA", "../shared/data"), name)
        if not path.exists():
            pytest.skip(f"needs {name} in TENON_DATA")
        return path

    return find


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def twenty_losses():
    """Trains a model on `loss_of(model)`, and returns the losses once they have been seen to fall."""

    def train(model, loss_of):
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
        for _ in range(20):
            optimiser.zero_grad()
            loss = loss_of(model)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        assert losses[-1] < 0.95 * losses[0]
        return losses

    return train


@pytest.fixture
def front_end_files(tmp_path):
    """The folder that tests/cpp/front_end.cpp reads."""
    from safetensors.torch import save_file
    from torchvision.ops import DeformConv2d

    layer, inputs = (
        DeformConv2d(4, 6, 3, padding=1, groups=2),
        {"input": torch.randn(1, 4, 7, 8), "offset": torch.randn(1, 36, 7, 8)},
    )
    torch.jit.script(layer).save(tmp_path / "scripted.pt")
    torch.jit.trace(layer, tuple(inputs.values())).save(tmp_path / "traced.pt")
    save_file(inputs | {"output": layer(**inputs).detach()}, tmp_path / "layer")
    return tmp_path
