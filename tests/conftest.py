"""Tiny random models, saved as folders so that they load as a user's would."""

import gc
import json
import os

import pytest
import torch
from tiny import (
    FAMILIES,
    QUIET,
    WORDS,
    chat_tokenizer,
    share_of_a,
    tiny_chat_model,
    tiny_model,
    tiny_tokenizer,
)
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from pprlib import PPRTrainer
from pprlib.core import checks

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or the oracle bm25s has JAX take most of a GPU


def pytest_collection_finish():
    """Every `train()` collects garbage. This spares it a walk through all that the imports made."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report leaks at exit


@pytest.fixture
def blank_pictures(monkeypatch):
    """A run makes its plots, but saves them as empty files. Drawing them is a quarter of a tiny run."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, path, **options: path.touch())


@pytest.fixture
def default_kernel(monkeypatch):
    """No layer of a tiny model is large enough for oneDNN, and looking for one is a third of its time."""
    monkeypatch.setenv("PPRLIB_KERNEL", "default")


@pytest.fixture(autouse=True)
def fresh_notices():
    checks._said.clear()


@pytest.fixture(autouse=True)
def exact_products():
    """On a GPU, a config with `torch_compile` or `tf32` makes them less exact for the whole process."""
    yield
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
    ]
)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny generator or scorer of some kind."""
    root = tmp_path_factory.mktemp("models")

    def folder(kind):
        path = root / kind
        if not path.exists():
            if kind in FAMILIES:
                model, tokenizer = tiny_model(kind, sharp=False), tiny_tokenizer(bos=kind == "bart")
            elif kind == "llama":
                model, tokenizer = tiny_chat_model(kind), chat_tokenizer()
            elif kind in ("gpt2", "gptj", "opt"):
                torch.manual_seed(0)
                tokenizer = tiny_tokenizer(bos=False)
                sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "rotary_dim": 4}
                config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
                model = AutoModelForCausalLM.from_config(config)
                tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()  # adds no EOS, like GPT-2
            else:
                torch.manual_seed(0)
                tokenizer = tiny_tokenizer(bos=True)
                sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
                sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 48}
                config = AutoConfig.for_model(
                    kind, vocab_size=len(tokenizer), max_position_embeddings=66, pad_token_id=0, **sizes
                )
                config.initializer_range = 0.2
                model = AutoModel.from_config(config)
            model.save_pretrained(path)
            tokenizer.save_pretrained(path)
        return str(path)

    return folder


@pytest.fixture
def rows():
    sources = [" ".join(WORDS[(3 * n + i * i) % 17] for i in range(2 + n % 4)) for n in range(24)]
    return [{"source": text, "references": [" ".join(reversed(text.split()))]} for text in sources]


@pytest.fixture
def data_folder(tmp_path, rows):
    folder = tmp_path / "toy"
    folder.mkdir()
    for name, part in {"train": rows[:16], "validation": rows[16:20], "test": rows[20:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    return folder


@pytest.fixture(scope="session")
def downloaded():
    """A real model's name, or a skip when it can't be had."""

    def name(model):
        try:
            AutoConfig.from_pretrained(model)
        except OSError:
            pytest.skip(f"{model} can't be downloaded")
        return model

    return name


@pytest.fixture
def tiny(saved, data_folder, tmp_path):
    """The parameters of a whole run that takes a second."""
    return {
        "model": saved("t5"),
        "dataset": str(data_folder),
        "utility": "bert_ibleu",
        "scorer": saved("bert"),
        "scorer_layer": 2,
        "selector_model": saved("bert"),
        "max_steps": 5,
        "max_new_tokens": 8,
        "learning_rate": 3e-3,
        "output_dir": str(tmp_path / "run"),
    }


@pytest.fixture
def make(saved, rows, tmp_path):
    def trainer(model="t5", utility=share_of_a, data=rows, eval_dataset=None, kind=PPRTrainer, **settings):
        defaults = {"output_dir": str(tmp_path), "max_steps": 4, "num_beams": 4, "learning_rate": 3e-3}
        named = isinstance(model, str)
        return kind(
            model=saved(model) if named else model,
            args=kind.config_class(**QUIET | defaults | settings),
            utility=utility,
            train_dataset=data,
            eval_dataset=eval_dataset,
            processing_class=None if named else tiny_tokenizer(),
        )

    return trainer
