"""A batch that goes through the model in pieces gives what it gives whole."""

import pytest
import torch
from tiny import WORDS

from pprlib.generation import batches
from pprlib.generation.loading import load_generator
from pprlib.losses.edges import path

ROWS = [{"source": " ".join(WORDS[(n + i) % 17] for i in range(n))} for n in (2, 40, 1, 3, 2, 1, 4)]


@pytest.mark.parametrize("kind", ["t5", "bart", "llama"])
@pytest.mark.parametrize("fast", [True, False])
def test_pieces_give_the_same_candidates_and_gradients(saved, monkeypatch, kind, fast):
    generator = load_generator(saved(kind), max_new_tokens=4, fast=fast)
    batch, found = generator.encode(ROWS), []
    for small, count in ((10_000, 1), (60, 2)):
        monkeypatch.setattr(batches, "SMALL", small)
        assert len(batch.pieces()) == count
        beams = generator.beams(batch, 3)
        samples = generator.candidates(batch, 3, True, seeds=range(7)) if fast else None
        edges = [edge for source in (6, 1, 0) for edge in path(source, beams[source][1])]
        log_probs = generator.log_probs(batch, beams, edges)
        gradient = torch.autograd.grad(log_probs.sum(), generator.model.get_output_embeddings().weight)
        found.append((beams, samples, log_probs, gradient))
    assert found[0][:2] == found[1][:2]
    torch.testing.assert_close(found[0][2:], found[1][2:], atol=1e-4, rtol=1e-4)
