import torch

from workers.runtime.devices import kernels


def test_tf32_shows_in_all_of_torchs_getters_and_is_put_back():
    def seen():
        matmul = torch.backends.cuda.matmul
        return matmul.allow_tf32, torch.get_float32_matmul_precision(), matmul.fp32_precision

    before = seen()
    with kernels(deterministic=False, tf32=True):
        assert seen() == (True, "high", "tf32")
    assert seen() == before
