from collections import Counter

import pytest
import torch
from tiny import BOS, EOS, NEVER, PAD, tiny_chat_model, tiny_model, uneven_batch
from torch.utils._python_dispatch import TorchDispatchMode

from pprlib import beam_search
from pprlib.core.kernels import has_bf16, kernel_name
from pprlib.generation import plain, search
from pprlib.generation.adapters import with_adapter
from pprlib.generation.fallback import has_fast_path
from pprlib.generation.stepping import GrowingTree
from pprlib.losses.edges import path


def generated(model, input_ids, mask, num_beams, limit, **options):
    """`generate` itself, with none of the library's code around it."""
    output = model.generate(
        input_ids,
        attention_mask=mask,
        num_beams=num_beams,
        num_return_sequences=num_beams,
        max_new_tokens=limit,
        forced_eos_token_id=None,
        **options,
    )
    rows = [row[: row.index(EOS) + 1] if EOS in row else row for row in output[:, 1:].tolist()]
    return [rows[start : start + num_beams] for start in range(0, len(rows), num_beams)]


@pytest.mark.parametrize("num_beams, limit", [(1, 12), (2, 12), (5, 3), (16, 12)])
@pytest.mark.parametrize("seed, vocab_size", [(0, None), (1, None), (2, 200)])
def test_same_beams_as_generate(family, device, seed, vocab_size, num_beams, limit):
    model, batch = tiny_model(family, seed, vocab_size).to(device), uneven_batch(seed, device=device)
    assert has_fast_path(model)
    assert beam_search(model, *batch, num_beams, limit) == generated(model, *batch, num_beams, limit)


def test_a_batch_wide_enough_to_reuse_the_logits_memory(family):
    model, batch = (
        tiny_model(family, vocab_size=200, sharp=family in ("bart", "marian")),
        uneven_batch(lengths=(4, 2, 3) * 7),
    )
    assert beam_search(model, *batch, 32, 4) == generated(model, *batch, 32, 4)


def test_early_stopping_is_that_of_generate(family):
    model, batch = tiny_model(family), uneven_batch()
    found = search.beam_search(model, *batch, 4, 20, early_stopping=True)
    for place, beams in enumerate(found):
        alone = (tensor[place : place + 1] for tensor in batch)
        assert [beams] == generated(model, *alone, 4, 20, early_stopping=True)
    assert found == plain.beam_search(model, *batch, 4, 20, early_stopping=True)


@pytest.mark.parametrize("penalty", [0.0, 2.0])
def test_length_penalty(family, penalty):
    model, batch = tiny_model(family), uneven_batch()
    assert beam_search(model, *batch, 4, 10, penalty) == generated(
        model, *batch, 4, 10, length_penalty=penalty
    )


@pytest.mark.parametrize("method", [search.beam_search, plain.beam_search])
@pytest.mark.parametrize("num_beams", [1, 4])
def test_each_source_has_its_own_limit(family, method, num_beams):
    model, (ids, mask), limits = tiny_model(family), uneven_batch(), [3, 9, 2, 6]
    alone = [generated(model, ids[i : i + 1], mask[i : i + 1], num_beams, limits[i])[0] for i in range(4)]
    assert method(model, ids, mask, num_beams, limits) == alone


@pytest.mark.parametrize("limit", [1, 2])
def test_the_shortest_limits(family, limit):
    model, batch = tiny_model(family), uneven_batch()
    assert beam_search(model, *batch, 1, limit) == generated(model, *batch, 1, limit)


def test_finished_sources_leave_the_batch(family, monkeypatch):
    sizes, step = [], GrowingTree.step
    monkeypatch.setattr(
        GrowingTree, "step", lambda self, tokens: sizes.append(len(tokens)) or step(self, tokens)
    )
    beams = search.beam_search(tiny_model(family), *uneven_batch(), 8, [3, 12, 3, 3])
    assert sizes[:4] == [4, 4, 4, 1]
    cut = [tokens for own in beams for tokens in own if tokens[-1] != EOS]
    assert cut and len(cut) < 32 and {len(tokens) for tokens in cut} <= {3, 12}


@pytest.mark.parametrize("method", [search.beam_search, plain.beam_search])
def test_shipped_advice_and_dropout_are_ignored_and_left_in_place(method):
    expected = generated(tiny_model("bart"), *uneven_batch(), 1, 10)
    model = tiny_model("bart", dropout=0.5).train()
    model.generation_config.update(num_beams=4, no_repeat_ngram_size=1, min_length=9, early_stopping=True)
    assert method(model, *uneven_batch(), 1, 10) == expected
    assert all(beams[0][0] == BOS for beams in expected)
    assert model.training and model.generation_config.no_repeat_ngram_size == 1


@pytest.mark.parametrize("method", [search.sample, plain.sample])
def test_sampling_is_unbiased(family, method):
    model, (ids, mask) = tiny_model(family, vocab_size=120, sharp=False), uneven_batch(lengths=(3,))
    start = [model.config.decoder_start_token_id, *[BOS] * (family == "bart")]
    logits = model(ids, decoder_input_ids=torch.tensor([start])).logits[0, -1].detach()
    if family == "marian":
        logits[PAD] = -torch.inf
    torch.manual_seed(0)
    counts = Counter(
        t[-1] for own in method(model, ids.expand(4, -1), mask.expand(4, -1), 1000, len(start)) for t in own
    )
    found = torch.tensor([counts[token] / 4000 for token in range(120)])
    assert (found - logits.softmax(0)).abs().sum() < 0.2 and len(counts) > 50  # top_k=50 would fail this


def test_sampling_a_certain_model_is_greedy(family):
    model, batch, limits = tiny_model(family), uneven_batch(), [3, 9, 2, 6]
    model.lm_head.register_forward_hook(lambda _, args, logits: logits * 1e4)
    assert search.sample(model, *batch, 3, limits) == [
        own * 3 for own in plain.beam_search(model, *batch, 1, limits)
    ]


def test_each_draw_continues_its_own_prefix(family):
    model, (ids, mask) = tiny_model(family), uneven_batch(lengths=(3,))
    torch.manual_seed(0)
    draws = [own for _ in range(10) for own in search.sample(model, ids, mask, 100, 4)[0]]

    def of_last_tokens(side):
        sequences = [tuple(tokens) for tokens in side]
        return plain.edge_log_probs(model, ids, mask, [path(0, one)[-1] for one in sequences], [sequences])

    fast, slow = of_last_tokens(draws[::2]), of_last_tokens(plain.sample(model, ids, mask, 500, 4)[0])
    assert abs(fast.mean() - slow.mean()) < 4 * ((fast.var() + slow.var()) / 500).sqrt()


def test_no_loop_reads_single_values(monkeypatch):
    model, reads = tiny_model("t5"), []
    for name in ("item", "__bool__", "__int__", "__float__", "__index__", "tolist"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=read: reads.append(1) or read(self))

    def count(limit):
        reads.clear()
        search.beam_search(model, *uneven_batch(), 8, limit)
        search.sample(model, *uneven_batch(), 2, limit)
        return len(reads)

    count(2)
    assert count(2) == count(12)


def test_bad_arguments():
    model, batch = tiny_model("t5"), uneven_batch()
    with pytest.raises(ValueError, match="num_beams must be at least 1"):
        beam_search(model, *batch, num_beams=0)
    with pytest.raises(ValueError, match="max_new_tokens must be at least 1"):
        beam_search(model, *batch, max_new_tokens=0)


class Calls(TorchDispatchMode):
    """Counts the kernels that are called, and the calls whose result the host must wait for."""

    kernels = syncs = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masks = name == "index" and any(one is not None and one.dtype == torch.bool for one in args[1])
        counts = name in ("nonzero", "item", "is_nonzero", "_local_scalar_dense") or (
            name == "where" and len(args) == 1
        )
        self.kernels, self.syncs = self.kernels + 1, self.syncs + (masks or counts)
        return func(*args, **(kwargs or {}))


def test_as_on_a_gpu_a_token_costs_one_sync_and_a_source_costs_no_more_kernels(family, monkeypatch):
    model = tiny_model(family)
    monkeypatch.setattr(search, "_is_steady", lambda device: True)
    assert search.beam_search(model, *uneven_batch(), 5, 12) == generated(model, *uneven_batch(), 5, 12)
    model.generation_config.eos_token_id = NEVER  # so that every beam runs to its limit
    found = {}
    for sources, limit in [(2, 4), (2, 8), (6, 8)]:
        batch = uneven_batch(lengths=(4, 2) * (sources // 2))
        with Calls() as found[sources, limit]:
            search.beam_search(model, *batch, 4, limit)
    assert found[2, 8].syncs - found[2, 4].syncs == 4 and found[6, 8].kernels < 1.05 * found[2, 8].kernels


@pytest.mark.parametrize("kind, bf16", [("t5", True), ("llama", True), ("t5", False), ("bart", False)])
def test_a_rough_search_finds_most_of_the_beams_and_leaves_the_model_as_it_was(kind, bf16, monkeypatch):
    if kernel_name() == "default" or (bf16 and not has_bf16()):
        pytest.skip("this processor searches exactly")
    monkeypatch.setattr(search, "has_bf16", lambda: bf16)
    model = tiny_chat_model(kind, hidden_size=256) if kind == "llama" else tiny_model(kind, d_model=256)
    asked, states = (model, *uneven_batch(), 4, 3), []
    model.get_output_embeddings().register_forward_hook(lambda _, args, out: states.append(out.clone()))
    exact, first = search.beam_search(*asked), len(states)
    rough = search.beam_search(*asked, rough=True)
    assert states[first].dtype == torch.float32 and not states[first].equal(states[0])
    assert sum(beam in own for beams, own in zip(rough, exact, strict=True) for beam in beams) >= 12
    assert search.beam_search(*asked, rough=True) == rough and search.beam_search(*asked) == exact


def test_a_search_in_whole_numbers_includes_the_adapter(monkeypatch):
    if kernel_name() == "default":
        pytest.skip("this processor searches exactly")
    monkeypatch.setattr(search, "has_bf16", lambda: False)
    asked = (model := tiny_model("t5", d_model=256), *uneven_batch(), 4, 3)
    without = search.beam_search(*asked)
    with_adapter(model, None, seed=0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.5)
    exact, rough = search.beam_search(*asked), search.beam_search(*asked, rough=True)

    def shared(others):
        return sum(beam in own for beams, own in zip(rough, others, strict=True) for beam in beams)

    assert shared(exact) >= 12 and shared(without) < 6
