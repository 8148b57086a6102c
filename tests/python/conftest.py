import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "treadle",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("treadle")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def random(device):
    return lambda *shape: torch.randn(shape, device=device)


@pytest.fixture
def place(device):
    """The device, under a policy that lets FP8 run there."""
    from fp8_checks import allow_fp8  # It imports transformers, which most tests do without.

    with allow_fp8(device):
        yield device


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
