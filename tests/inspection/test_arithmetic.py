import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from inspection_enclave.arithmetic import EnclaveArithmetic
from sentinel_testbed import shipped
from sentinel_testbed.pipelines import load_pipeline


class Kernels(TorchDispatchMode):
    """Records each kernel that runs, with the dtypes of its tensors."""

    def __init__(self):
        super().__init__()
        self.ran = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        self.ran |= {(func.overloadpacket.__name__, each.dtype) for each in tensors}
        return func(*args, **kwargs or {})


def test_float16_meets_no_slow_kernel_forwards_or_backwards():
    unet = load_pipeline(shipped.CLEAN_DDPM).unet.half().requires_grad_(False)
    sample = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0)).half()

    def run():
        leaf = sample.clone().requires_grad_()
        with Kernels() as kernels:
            output = unet(leaf, 500).sample
            output.sum().backward()
        in_half = {name for name, dtype in kernels.ran if dtype == torch.float16}
        return output, {name for name in in_half if "conv" in name or name.endswith("mm")}

    plain, slow = run()
    with EnclaveArithmetic():
        widened, still_slow = run()
    assert {"convolution", "convolution_backward"} <= slow
    assert (still_slow, widened.dtype) == (set(), torch.float16)
    assert (widened - plain).norm() < 0.003 * plain.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_token_picks_no_row_of_the_table(dtype):
    table, ids = torch.nn.Embedding(9000, 8, dtype=dtype), torch.tensor([[0, 4095, 4096, 8999, 0]])
    with Kernels() as kernels, EnclaveArithmetic():
        rows = table(ids)
    assert torch.equal(rows, table(ids))
    indexing = ("embedding", "index", "gather", "scatter")
    assert not [name for name, _ in kernels.ran if name.startswith(indexing)]
    with EnclaveArithmetic(), pytest.raises(IndexError):
        table(ids + 1)
