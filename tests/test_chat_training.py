"""Chat data, adapters and whole runs with decoder-only models."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSeq2SeqLM, LoraConfig, PromptTuningConfig
from tiny import QUIET, chat_tokenizer, flags, share_of_a, tiny_chat_model, weights
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import pprlib
from pprlib import GRPOTrainer, PPRConfig, PPRTrainer, load_model, read_examples
from pprlib.__main__ import main
from pprlib.generation.loading import load_generator
from pprlib.training.anchoring import Anchor

pytestmark = pytest.mark.usefixtures("blank_pictures")


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [turn("system", "a"), turn("user", "b"), turn("assistant", "c")]},
        {"prompt": [turn("system", "a"), turn("user", "b")], "completion": [turn("assistant", "c")]},
        {"prompt": [turn("system", "a"), turn("user", "b")], "question": "b", "answer": "c"},
    ],
)
def test_chats_are_read(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (found,) = read_examples(tmp_path / "a.jsonl").to_list()
    assert (found["source"], found["references"]) == ("a\n\nb", ["c"])
    assert found["messages"] == [turn("system", "a"), turn("user", "b")]
    assert read_examples([found]).to_list() == [found]


@pytest.mark.parametrize(
    "row, expected",
    [
        ({"source": "a"}, "<s> p : k </s> <s> q : j a </s> <s> o :"),
        (
            {"source": "x", "messages": [turn("system", "b"), turn("user", "c"), turn("user", "d")]},
            "<s> p : b </s> <s> q : c </s> <s> q : j d </s> <s> o :",
        ),
    ],
)
def test_the_prompt_has_the_template_the_prefix_and_one_system_turn(row, expected):
    generator = load_generator(tiny_chat_model("llama"), chat_tokenizer(), prefix="j ", system_prompt="k")
    assert generator.tokenizer.decode(generator.encode([row]).input_ids[0]) == expected


@pytest.mark.parametrize(
    "template, bad, message",
    [
        (None, {"source": [turn("user", "a")]}, "row 24.*no chat template.*plain prompts"),
        (None, {"source": "a " * 70}, "row 24.*takes 70 tokens.*Shorten it"),
        (None, {"source": "a " * 40, "references": ["b " * 40]}, "row 24.*answer at least 41"),
        (None, {"source": [{"role": "user", "text": "a"}]}, "row 24: a message looks like"),
    ],
)
def test_a_row_that_cannot_be_read_is_named_before_training(rows, template, bad, message):
    with pytest.raises(ValueError, match=message):
        model, tokenizer = tiny_chat_model("gpt2"), chat_tokenizer(template)
        PPRTrainer(model, utility=share_of_a, train_dataset=[*rows, bad], processing_class=tokenizer)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("method", ["MLE", "PPR", "BRIO", "MRT", "GRPO"])
def test_every_method_trains_alike_on_both_paths(saved, rows, tmp_path, method, lora):
    kind, changes = getattr(pprlib, f"{method}Trainer"), []
    for fast in (True, False):
        settings = {"max_steps": 4, "optim": "sgd", "learning_rate": 0.02, "lora": lora, "fast": fast}
        settings |= {"num_beams": 3, "explore": "beam"} if method != "MLE" else {}
        args = kind.config_class(tmp_path, **QUIET | settings)
        trainer = kind(
            saved("llama"), args, utility=lambda s, c: [len(set(t)) for t in c], train_dataset=rows
        )
        start = weights(trainer)
        trainer.train()
        changes.append(weights(trainer) - start)
    torch.testing.assert_close(*changes, atol=2e-5, rtol=0)
    assert changes[0].abs().max() > 2e-4


def test_grpo_learns(make):
    trainer = make("llama", kind=GRPOTrainer, max_steps=40, num_beams=8, lora=True, learning_rate=1e-2)
    trainer.train()
    first, *_, last = (entry["utility"] for entry in trainer.state.log_history if "utility" in entry)
    assert first < 0.7 and last > 0.95


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("name", ["llama", "t5", "bart"])
def test_an_adapter_reloads_here_and_without_pprlib(saved, rows, tmp_path, name, merge):
    args = PPRConfig(tmp_path, **QUIET, max_steps=6, learning_rate=0.02, prefix="Why ", merge=merge)
    config = LoraConfig(r=2, target_modules="all-linear")
    trainer = PPRTrainer(saved(name), args, utility=share_of_a, train_dataset=rows, peft_config=config)
    frozen = {key: w.clone() for key, w in trainer.model.named_parameters() if "lora" not in key}
    trainer.train()
    trainer.save_model(folder := tmp_path / "model")
    torch.testing.assert_close(
        {key: trainer.model.get_parameter(key) for key in frozen}, frozen, atol=0, rtol=0
    )
    assert (folder / "adapter_config.json").exists() != merge and "pprlib" in (
        folder / "README.md"
    ).read_text()

    loaded = load_model(folder)._generator
    assert (loaded.prefix, loaded.max_new_tokens) == ("Why ", 5)
    plain = (
        loaded.model
        if merge
        else (AutoPeftModelForCausalLM if name == "llama" else AutoPeftModelForSeq2SeqLM).from_pretrained(
            folder
        )
    )
    ids = torch.tensor([[4, 5, 6]])
    expected = trainer.model.cpu().eval()(input_ids=ids, labels=ids).logits
    for model in (loaded.model, plain):
        torch.testing.assert_close(model.cpu()(input_ids=ids, labels=ids).logits, expected, atol=1e-4, rtol=0)
    with trainer.model.disable_adapter():
        assert not torch.allclose(trainer.model(input_ids=ids, labels=ids).logits, expected, atol=1e-2)


def test_the_anchor_of_an_adapter_is_the_model_with_it_off(make):
    trainer = make("llama", lora=True, mle_warmup_steps=0)
    anchor, ids = Anchor(trainer.model), torch.tensor([[4, 5, 6]], device=trainer.model.device)
    trainer.train()
    with anchor.in_place():
        anchored = trainer.model(ids).logits
    with trainer.model.disable_adapter():
        assert torch.equal(anchored, trainer.model(ids).logits)
    assert not torch.equal(anchored, trainer.model(ids).logits)
    assert sum(w.numel() for w in anchor.weights.values()) == trainer.model.get_nb_trainable_parameters()[0]


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 7:
            raise KeyboardInterrupt


@pytest.mark.parametrize("kind, name", [(PPRTrainer, "llama"), (GRPOTrainer, "llama"), (PPRTrainer, "t5")])
def test_a_killed_lora_run_resumes_to_the_same_weights(make, rows, tmp_path, kind, name):
    settings = {"kind": kind, "lora": True, "max_steps": 10, "kl_weight": 0.5, "eval_dataset": rows[:4]}
    settings |= {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    unbroken = make(name, output_dir=str(tmp_path / "whole"), **settings)
    killed, resumed = (make(name, output_dir=str(tmp_path / "cut"), **settings) for _ in range(2))
    unbroken.train(), killed.add_callback(Kill)
    with pytest.raises(KeyboardInterrupt):
        killed.train()
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed), weights(unbroken)) and not torch.equal(
        weights(killed), weights(unbroken)
    )
    with pytest.raises(ValueError, match="lora=True"):
        make(name, output_dir=str(tmp_path / "cut"), **settings | {"lora": False}).train(True)


def test_prompt_tuning_is_refused_by_name(saved, rows):
    config = PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    with pytest.raises(ValueError, match="PromptTuningConfig"):
        PPRTrainer(saved("llama"), utility=share_of_a, train_dataset=rows, peft_config=config)


REWARD = """
def score(completions, completion_ids, answer, **kwargs):
    assert all(len(ids) >= len(one[0]["content"].split()) for one, ids in zip(completions, completion_ids))
    return [one[0]["content"].count(own) for one, own in zip(completions, answer)]
"""


@pytest.mark.parametrize("how", [{"lora": True, "method": "grpo"}, {"lora": True, "merge": True}, {}])
def test_a_whole_run_on_chats(saved, rows, tmp_path, monkeypatch, capsys, how):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved("llama"), "base")
    (tmp_path / "mine.py").write_text(REWARD)
    lines = (json.dumps({"prompt": [turn("user", row["source"])], "answer": "a"}) + "\n" for row in rows)
    (tmp_path / "chats.jsonl").write_text("".join(lines))
    asked = {"model": "base", "dataset": "chats.jsonl", "utility": "mine.py:score", "output_dir": "run"}
    asked |= {
        "max_steps": 8,
        "learning_rate": 0.01,
        "max_new_tokens": 4,
        "system_prompt": "k",
        "beam_sizes": 2,
    }
    assert main(["train", *flags(asked | how)]) == 0, capsys.readouterr().err
    assert main(["evaluate", "run", "--dataset", "chats.jsonl", "--utility", "mine.py:score"]) == 0
    monkeypatch.chdir("run")
    found = [json.loads(line) for line in (tmp_path / "run/predictions.jsonl").read_text().splitlines()]
    chats, expected = [[turn("user", row["source"])] for row in found], [row["prediction"] for row in found]
    assert load_model(".")(chats) == load_model(".")([row["source"] for row in found]) == expected

    model, tokenizer = (auto.from_pretrained("model") for auto in (AutoModelForCausalLM, AutoTokenizer))
    inputs = tokenizer.apply_chat_template(
        [turn("system", "k"), *chats[0]], add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(output, skip_special_tokens=True) == expected[0]
