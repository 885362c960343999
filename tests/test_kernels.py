import pytest
import torch

from pprlib.core import kernels


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_onednn_gives_the_default_values_and_gradients(bias):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 300, bias=bias), torch.randn(5, 3, 256, requires_grad=True)
    expected = layer(x.transpose(0, 1))
    with kernels.OneDnn():
        found = layer(x.transpose(0, 1))
        with torch.no_grad():
            torch.testing.assert_close(layer(x.transpose(0, 1)), expected)
    assert "OneDnn" in found.grad_fn.name() and "OneDnn" not in layer(x).grad_fn.name()
    gradients = [torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]) for y in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "asked, speedup, name",
    [
        ("auto", 2.5, "onednn"),
        ("auto", 1.1, "onednn_thin"),
        ("auto", 1.3, "onednn_forward"),
        ("auto", 0.9, "default"),
        ("default", 2.5, "default"),
        ("onednn", 0.9, "onednn"),
        ("onednn", 0.0, "default"),
    ],
)
def test_choice(monkeypatch, asked, speedup, name):
    monkeypatch.setenv("PPRLIB_KERNEL", asked)
    monkeypatch.setattr(kernels, "onednn_speedup", lambda *shape: speedup)
    assert kernels.kernel_name() == name


def test_timing_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    kernels.onednn_speedup.__wrapped__(8, 8)
    assert torch.equal(state, torch.get_rng_state())
