import subprocess
import sys

import psutil
import pytest
import torch
from transformers import TrainerCallback

from pprlib.core.memory import GLIBC, MB

pytestmark = pytest.mark.skipif(not GLIBC, reason="other allocators are left alone")

SCRIPT = """
import psutil
from pprlib.core.memory import MB, keeping_memory

def held_after_freeing():
    b"x" * (200 * MB)
    return held()

def held():
    return psutil.Process().memory_info().rss // MB

start = held()
before = held_after_freeing()
try:
    with keeping_memory():
        inside = held_after_freeing()
        raise KeyboardInterrupt
except KeyboardInterrupt:
    print(*(one - start for one in (before, inside, held(), held_after_freeing())))
"""


def test_freed_memory_is_kept_inside_the_block_and_nowhere_else():
    found = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True).stdout
    before, inside, after, later = map(int, found.split())
    assert inside > 190 and max(before, after, later) < 10


class Splinters(TrainerCallback):
    """Frees a block at each step, and pins its place, so that the next, larger one needs new memory."""

    def __init__(self):
        self.pins, self.sizes = [], []

    def on_step_begin(self, args, state, control, **kwargs):
        size = (100 + state.global_step) * MB
        block = torch.ones(size, dtype=torch.uint8)
        self.pins.append(torch.empty(size, dtype=torch.uint8))  # never written, so it takes no pages
        del block
        self.sizes.append(psutil.Process().memory_info().rss // MB)


def test_memory_that_cannot_be_used_again_does_not_pile_up(make):
    trainer = make(max_steps=20, use_cpu=True)
    trainer.add_callback(splinters := Splinters())
    trainer.train()
    assert max(splinters.sizes) - splinters.sizes[0] < 1000
