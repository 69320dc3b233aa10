import pytest
import torch

from workbench.runtime.kernels import linear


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


def test_a_wide_product_with_narrow_weights_is_not_rounded(monkeypatch):
    from workbench.runtime import kernels

    monkeypatch.setattr(kernels, "_WIDE_COLUMNS", 7)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 3, 16, generator=generator, requires_grad=True)
    weight, bias = torch.randn(16, 30, generator=generator).bfloat16(), torch.full((30,), -100).bfloat16()
    found, plain = kernels.wide_linear(x, weight, bias), x @ weight.float() + bias.float()
    torch.testing.assert_close(found, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.logsumexp(-1).sum(), x)[0] for y in (found, plain)))
    assert (plain.bfloat16() - plain).abs().max() > 0.1


def test_batches_run_with_wide_sums_and_leave_the_users_setting():
    from workbench.runtime.memory import halving

    def setting(_=None):
        return torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction

    assert [seen for _, seen in halving([[0]], setting)] == [False]
    assert setting()
