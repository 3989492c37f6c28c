import pytest

from latentvla_jax import InputError
from latentvla_jax.training.accelerators import ACCELERATORS, find_accelerator, get_accelerator_bytes


@pytest.mark.parametrize(
    ("device_kind", "name"),
    [
        ("TPU v5", "v5p"),
        ("TPU v5 lite", "v5e"),
        ("TPU v6 lite", "v6e"),
        ("NVIDIA A100-SXM4-40GB", "a100-40"),
        ("NVIDIA A100 80GB PCIe", "a100-80"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H200", "h200"),
        ("V6E", "v6e"),
    ],
)
def test_accelerator_is_found_by_device_kind_or_key(device_kind, name):
    assert find_accelerator(device_kind) is ACCELERATORS[name]


@pytest.mark.parametrize("device_kind", ["v5", "v5x", "a100", "v5p-32", "h1000", "TPU v4 lite", "NVIDIA GH200 480GB"])
def test_accelerator_lookup_rejects_ambiguous_name(device_kind):
    with pytest.raises(InputError, match="--device_gb"):
        get_accelerator_bytes(device_kind)
