import pytest
import torch

from workbench.kernels import linear


@pytest.mark.parametrize(
    "layout", [lambda w: w, lambda w: w.T.contiguous().T, lambda w: w.repeat(1, 2)[:, :256]]
)
def test_the_fast_product_and_its_gradients_equal_the_plain_ones(layout):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator).requires_grad_()
        for shape in ((4, 50, 128), (128, 256), (256,))
    )
    fast, plain = linear(x, layout(weight), bias), x @ weight + bias
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(out.sin().sum(), (x, weight, bias)) for out in (fast, plain))
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)
