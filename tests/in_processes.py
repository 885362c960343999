"""Trains with every trainer, in however many processes it was started, and saves each one's weights."""

import sys

import torch
from tiny import WORDS

import pprlib
from pprlib.core.processes import join_processes, leave_processes, process_count, process_index

ROWS = [
    {"source": f"{a} {b}", "references": [f"{b} {a} " * (1 + n % 3)]}
    for n, a in enumerate(WORDS[:16])
    for b in WORDS[:4]
]
EXPLORING = {"num_beams": 3, "mle_warmup_steps": 1}
CASES = {
    "MLE": {},
    "PPR": EXPLORING,
    "MRT": EXPLORING,
    "BRIO": EXPLORING,
    "PPR with few pairs": {
        "num_beams": 3,
        "mle_warmup_steps": 0,
        "reference_weight": 0,
        "pseudo_reference_weight": 0,
    },
    "PPR with a chat model and LoRA": EXPLORING | {"lora": True},
    "GRPO with a chat model and LoRA": {"num_beams": 3, "lora": True},
    "MBRPG": {"credit": "batch", "lookahead": 2, "mle_warmup_steps": 1},
    "MBRPG by gold": {"credit": "gold", "lookahead": 2},
    "MBRPG by pair": {"credit": "pair", "lookahead": 2, "mle_warmup_steps": 1},
}


def uneven(sources, candidates):
    """Ties all the candidates of most sources, which then have no pairs."""
    return [
        sum(map(ord, text)) % 7 / 7 * source.endswith("a")
        for source, text in zip(sources, candidates, strict=True)
    ]


def train_all(model, encoder, chat_model, folder):
    found = {}
    for name, settings in CASES.items():
        plans = settings.get("credit") in ("batch", "pair")
        kind = getattr(pprlib, f"{name.split()[0]}Trainer")
        args = kind.config_class(
            f"{folder}/{name}",
            max_steps=4,
            per_device_train_batch_size=2 // process_count(),
            gradient_accumulation_steps=2,
            max_new_tokens=4,
            optim="sgd",
            learning_rate=0.1,
            save_steps=2,
            disable_tqdm=True,
            use_cpu=True,
            **({} if plans else {"eval_strategy": "steps", "eval_steps": 2}),  # keep the last
            **settings | ({"selector_model": encoder} if "credit" in settings else {}),
        )
        start = chat_model if "chat" in name else model
        trainer = kind(start, args, utility=uneven, train_dataset=ROWS, eval_dataset=ROWS[:5])
        start = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
        trainer.train()
        found[name] = (torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - start).detach()
        if plans:
            found[f"{name}: rewards"] = torch.tensor([one["rewards"] for one in trainer._agent.rounds]) / 100
    return found


if __name__ == "__main__":
    join_processes()
    torch.save(train_all(*sys.argv[1:]), f"{sys.argv[4]}/{process_index()}.pt")
    leave_processes()
