import torch

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float64: 1e-13}


def assert_close(got, expected, tolerance=None):
    """Bounds the error in norm by the promise for the result's type, and each element's by five times that."""
    tolerance = tolerance or TOLERANCES[got.dtype]
    assert got.shape == expected.shape
    got, expected = got.detach().cpu().double(), expected.detach().cpu().double()
    error = (got - expected).abs()
    assert error.norm() <= tolerance * expected.norm()
    typical = expected.norm() / max(int(expected.count_nonzero()), 1) ** 0.5
    assert (error <= 5 * tolerance * (expected.abs() + typical)).all()
