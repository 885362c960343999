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
    "asked, instructions, amd, works, name",
    [
        ("auto", "AVX512", True, True, "onednn"),
        ("auto", "AVX512", False, True, "onednn_thin"),
        ("auto", "AVX2", True, True, "onednn_thin"),
        ("auto", "SVE256", False, True, "default"),
        ("default", "AVX512", True, True, "default"),
        ("onednn", "AVX2", False, True, "onednn"),
        ("onednn", "AVX512", True, False, "default"),
    ],
)
def test_the_choice_follows_the_processor(monkeypatch, asked, instructions, amd, works, name):
    monkeypatch.setenv("PPRLIB_KERNEL", asked)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": amd})
    monkeypatch.setattr(kernels, "has_onednn", lambda: works)
    assert kernels.kernel_name() == name
