import pytest
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM

from pprlib.core import kernels
from pprlib.core.pretrained import evaluating, load_frozen
from pprlib.generation.loading import load_writer


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("bias, width", [(True, 300), (False, 300), (False, 2 * kernels.SLAB + 5)])
def test_onednn_gives_the_default_values_and_gradients(bias, width):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, width, bias=bias), torch.randn(5, 3, 256, requires_grad=True)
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


@pytest.mark.skipif(kernels.kernel_name() == "default", reason="needs oneDNN on x86")
def test_int8_is_close_for_rows_of_any_size_and_ignores_the_rest_of_the_batch():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 300), torch.randn(4, 3, 256)
    x[0], x[1], x[2] = 0, 1e4 * x[1], 1  # equal inputs and weights give the largest sums
    with torch.no_grad():
        layer.weight[0], layer.weight[1] = 0, 0.1
        linear, expected = kernels.int8_linear(layer.weight, layer.bias), layer(x)
        assert ((linear(x) - expected).norm(dim=-1) < 0.03 * expected.norm(dim=-1)).all()
        assert linear(x)[3].equal(linear(x[3]))
        assert linear(x.transpose(0, 1)).equal(linear(x).transpose(0, 1))


def test_training_and_a_gpus_search_avoid_cudnn_attention_and_put_the_setting_back(make):
    allowed, seen = torch.backends.cuda.cudnn_sdp_enabled, set()
    with kernels.fastest_kernel(torch.device("cuda")):
        assert not allowed()
    trainer = make(fast=False, max_steps=2)
    trainer.model.lm_head.register_forward_hook(lambda *_: seen.add(allowed()))
    trainer.train()
    assert seen == {False} and allowed()


def test_the_models_that_we_load_fetch_no_kernels(saved):
    models = load_writer(saved("llama")), load_frozen(AutoModel, saved("bert"))
    assert not any(model.train().use_kernels for model in models)


def test_a_borrowed_model_keeps_its_kernels_for_training(saved):
    model = AutoModel.from_pretrained(saved("bert"), use_kernels=True).train()
    for_training = model.kernels_mode
    with evaluating(model):
        assert not any(module.training for module in model.modules())
    assert model.kernels_mode == for_training != model.eval().kernels_mode


def test_no_gradient_passes_through_kernels_for_inference(make, saved):
    model, seen = AutoModelForSeq2SeqLM.from_pretrained(saved("t5"), use_kernels=True).train(), set()
    for_training = model.kernels_mode
    trainer = make(model, mle_warmup_steps=1)
    model.encoder.register_forward_hook(lambda *_: seen.add((model.training, model.kernels_mode)))
    trainer.train()
    assert seen == {(True, for_training), (False, for_training)}
