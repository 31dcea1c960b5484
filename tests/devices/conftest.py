import jax
import pytest


@pytest.fixture
def eight_devices():
    if jax.device_count() != 8:
        pytest.skip("needs eight devices: set JAX_NUM_CPU_DEVICES=8")
