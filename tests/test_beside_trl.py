"""TRL as the oracle: the same samples must get the same rewards, loss and gradient."""

import asyncio

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tiny import EOS, QUIET, chat_tokenizer, tiny_chat_model
from transformers import AutoModelForSequenceClassification

from pprlib import GRPOConfig, GRPOTrainer, read_examples
from pprlib.generation.chat import ChatGenerator
from pprlib.generation.decoding import generate
from pprlib.generation.loading import load_generator
from pprlib.metrics.audit import audit
from pprlib.metrics.utility import Unscored, score
from pprlib.report.peers import Entry, race

trl = pytest.importorskip("trl")
rewards = pytest.importorskip("trl.rewards")

TEXTS = [
    "<think> a </think> $\\boxed{4}$",
    "<think> a a a a </think> $\\boxed{5}$",
    "$\\boxed{4}$",
    "b c d e f g",
]
SOLUTIONS = {"a b": "$4$", "c d e": "$5$", "f": ""}  # the last can't be parsed, and gets None


def tokenizer_with_maths():
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "$\\boxed{4}$", "$\\boxed{5}$"])
    return tokenizer


def samples():
    ids = [tuple(one) for one in tokenizer_with_maths()(TEXTS)["input_ids"]]
    return [(*one, EOS) for one in ids[:3]] + ids[3:]


def some_only(prompts, completion_ids, trainer_state, log_metric, log_extra, solution, **kwargs):
    log_metric("mine", 3), log_extra("seen", solution)
    return [None if len(ids) == 2 else len(ids) + trainer_state.global_step for ids in completion_ids]


async def later(completions, **kwargs):
    await asyncio.sleep(0)
    return [len(str(one)) / 10 for one in completions]


def step_of(trainer):
    start = {name: w.detach().clone() for name, w in trainer.model.named_parameters()}
    loss = trainer.train().training_loss
    return loss, {name: start[name] - w.detach() for name, w in trainer.model.named_parameters()}


def both(tmp_path, monkeypatch, functions, chat, family="llama", accumulate=1, **more):
    """One step of plain gradient descent by each library, on the same samples, and each one's rewards."""
    # TRL pads prompts on the left without shifting their positions, which GPT-2 would notice.
    solutions = {(p + " a a")[:5] if family == "gpt2" else p: s for p, s in SOLUTIONS.items()}
    rows = [
        {"prompt": [{"role": "user", "content": p}] if chat else p, "solution": s}
        for p, s in solutions.items()
    ]
    tokenizers = [tokenizer_with_maths() for _ in range(2)]
    for tokenizer in tokenizers if not chat else []:
        tokenizer.chat_template = None
    shared = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "use_cpu": True}
    shared |= {"save_strategy": "no", "logging_steps": 1, "gradient_accumulation_steps": accumulate, **more}
    models = [tiny_chat_model(family, vocab_size=len(tokenizers[0])) for _ in range(2)]

    theirs = trl.GRPOTrainer(
        models[0],
        list(functions),
        trl.GRPOConfig(
            str(tmp_path),
            **shared,
            num_generations=4,
            per_device_train_batch_size=12 // accumulate,
            bf16=False,
        ),
        Dataset.from_list(rows),
        processing_class=tokenizers[0],
    )
    generate = theirs._generate_single_turn
    theirs._generate_single_turn = lambda *a, **k: ([list(t) for t in samples()] * 3, *generate(*a, **k)[1:])
    theirs.generation_config.max_new_tokens = theirs.generation_kwargs["max_new_tokens"] = 1

    monkeypatch.setattr(ChatGenerator, "candidates", lambda self, batch, *a: [samples()] * len(batch.limits))
    args = GRPOConfig(
        tmp_path, **QUIET | shared | {"per_device_train_batch_size": 3 // accumulate}, num_beams=4
    )
    ours = GRPOTrainer(
        models[1],
        args,
        utility=list(functions),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizers[1],
    )
    (our_loss, our_step), (their_loss, their_step) = step_of(ours), step_of(theirs)
    assert our_loss == pytest.approx(their_loss, abs=1e-5)
    torch.testing.assert_close(our_step, their_step, atol=1e-4, rtol=1e-3)
    assert max(change.abs().max() for change in our_step.values()) > 0.01
    return ours, theirs


@pytest.mark.parametrize(
    "family, chat, accumulate", [("llama", True, 1), ("qwen3", True, 3), ("gpt2", False, 1)]
)
def test_loss_and_gradient_equal_trls(tmp_path, monkeypatch, family, chat, accumulate):
    ours, _ = both(
        tmp_path, monkeypatch, [some_only, later], chat, family, accumulate, reward_weights=[1, 0.3]
    )
    assert ours.state.log_history[0]["mine"] == 3


def test_a_lora_run_on_trls_samples_ends_with_trls_adapter(tmp_path, monkeypatch):
    """With each library's own optimizer, clipping and reward plumbing, over several steps."""
    rows = [
        {"prompt": [{"role": "user", "content": text}]} for text in ("a b", "c d e", "f", "g h", "i", "j")
    ]
    shared = {"max_steps": 6, "learning_rate": 5e-3, "lr_scheduler_type": "linear", "max_grad_norm": 0.1}
    shared |= {"use_cpu": True, "save_strategy": "no"}

    def trainer(kind, args, **utility):
        model, adapter = tiny_chat_model("llama"), LoraConfig(r=4, target_modules="all-linear")
        given = {"train_dataset": Dataset.from_list(rows), "processing_class": chat_tokenizer()}
        return kind(model, args=args, peft_config=adapter, **given, **utility)

    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6}
    args = trl.GRPOConfig(str(tmp_path), **shared, **sizes, shuffle_dataset=False, bf16=False)
    theirs = trainer(trl.GRPOTrainer, args, reward_funcs=later)
    sizes = {"num_beams": 4, "per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
    ours = trainer(GRPOTrainer, GRPOConfig(tmp_path, **QUIET | shared | sizes), utility=later)
    ours.model.load_state_dict(theirs.model.state_dict())
    generate, drawn = theirs._generate_single_turn, []

    def recording(*args, **kwargs):
        found = generate(*args, **kwargs)
        drawn.append([list(map(tuple, found[0][start : start + 4])) for start in (0, 4)])
        return found

    theirs._generate_single_turn = recording
    monkeypatch.setattr(ChatGenerator, "candidates", lambda *args: drawn.pop(0))
    (_, their_change), (_, our_change) = step_of(theirs), step_of(ours)
    torch.testing.assert_close(our_change, their_change, atol=1e-4, rtol=1e-2)
    assert not drawn and max(change.abs().max() for change in our_change.values()) > 0.01


def test_samples_that_nothing_scores_get_no_advantage(tmp_path, monkeypatch, capsys):
    both(tmp_path, monkeypatch, [some_only], chat=True)
    assert "The utility logged 'seen'" in capsys.readouterr().err


@pytest.mark.parametrize("chat", [True, False])
def test_a_reward_model_by_name(tmp_path, monkeypatch, chat):
    config = tiny_chat_model("llama", vocab_size=len(tokenizer_with_maths()), num_labels=1).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "judge")
    tokenizer_with_maths().save_pretrained(tmp_path / "judge")
    both(tmp_path, monkeypatch, [str(tmp_path / "judge")], chat)


def test_every_function_of_trl_rewards_gives_trls_values(tmp_path, monkeypatch):
    made = {
        "get_cosine_scaled_reward": [8],
        "get_repetition_penalty_reward": [2],
        "get_soft_overlong_punishment": [7, 4],
    }
    found = {name: one for name in rewards.__all__ if callable(one := getattr(rewards, name))}
    functions = [one(*made[name]) if name in made else one for name, one in found.items()]
    ours, theirs = both(tmp_path, monkeypatch, functions, chat=True)
    outputs = list(map(ours._generator.text, samples()))
    for function, name in zip(functions, theirs.reward_func_names, strict=True):
        by_row = {row["source"]: score(function, [row] * 4, outputs) for row in ours.train_dataset}
        order = [prompt[0]["content"] for prompt in list(theirs._logs["prompt"])[::4]]
        found = [torch.nan if isinstance(v, Unscored) else v for source in order for v in by_row[source]]
        assert (
            found == pytest.approx(list(theirs._logs["rewards"][name]), nan_ok=True) and len(set(found)) > 1
        )


def test_a_column_is_there_under_its_own_name(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\nTwo and two?,4\n")
    rows = read_examples(tmp_path / "a.csv").to_list()
    assert score(lambda completions, answer, **kwargs: [completions == answer], rows, ["4"]) == [1]


@pytest.mark.parametrize("name", ["trl", "grpo", "ppr"])
def test_a_race_scores_every_contender_from_the_same_start(saved, name):
    texts = ["a b c", "b c d", "c d e", "d e f"]
    rows = [{"prompt": [{"role": "user", "content": t}], "text": t, "references": [t[:3]]} for t in texts]
    entry = Entry(name, rows, True, {"max_steps": 2}, prompts=2, model=str(saved("llama")))
    first, *_, last = race(entry, rows, every=1e-9)
    plain = [{"source": text} for text in texts]
    untrained = [own[0] for own in generate(load_generator(saved("llama"), max_new_tokens=32), plain)]
    assert first["word_edits"] == audit(texts, untrained)["word_edits"] and first["seconds"] == 0
    assert last["step"] == 2 and len(last["rewards"]) == 4
