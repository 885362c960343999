"""Run by test_trainers under torchrun: each process trains on its own rows, and saves its weights."""

import sys

import torch
from tiny import WORDS, share_of_a

from pprlib import PPRConfig, PPRTrainer

model, folder = sys.argv[1:]
args = PPRConfig(
    folder, max_steps=3, mle_warmup_steps=1, num_beams=3, max_new_tokens=4, save_strategy="no", use_cpu=True
)
rows = [{"source": f"{one} {other}"} for one in WORDS for other in WORDS[:3]]
trainer = PPRTrainer(model, args, utility=share_of_a, train_dataset=rows)
start = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
trainer.train()
end = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
torch.save((start, end), f"{folder}/{args.process_index}.pt")
torch.distributed.destroy_process_group()
