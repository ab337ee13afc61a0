"""Inputs, and small models on disk. Only the tests that use those need transformers."""

import pytest

from tests.support.torch_cases import make_inputs


@pytest.fixture
def plain(tmp_path):
    from tests.support.small_models import save_model

    return save_model(tmp_path / "model", "qwen3_moe")


@pytest.fixture
def twin(plain):
    """Quantizes `plain` where it lies."""
    from tests.support.small_models import quantize_model

    return quantize_model(plain, "ct-int4")


@pytest.fixture
def x(device):
    return make_inputs(device, 6)[0]
