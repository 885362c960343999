"""Decoder-only models on the fast path, against their own `forward` and `generate`."""

import pytest
import torch
import torch.nn.functional as F
from tiny import CHAT_FAMILIES, EOS, PAD, chat_tokenizer, tiny_chat_model, tiny_model, uneven_batch

from pprlib import beam_search
from pprlib.generation import chat_pass, plain, search
from pprlib.generation.adapters import with_adapter
from pprlib.generation.fallback import fast_log_probs, has_fast_path
from pprlib.generation.loading import load_generator
from pprlib.generation.tree_pass import Bundles
from pprlib.losses.edges import look_up, nodes_of, path

SEQUENCES = [[(5, 6, 7, 1), (5, 6, 8), (9,)], [], [(4, 4, 4, 1)], [(7, 1), (8, 1)]]
EDGES = [edge for source, own in enumerate(SEQUENCES) for tokens in own for edge in path(source, tokens)]


@pytest.fixture(params=CHAT_FAMILIES)
def model(request, device):
    return tiny_chat_model(request.param).to(device)


def prompts(stem, device="cpu"):
    ids, mask = uneven_batch(lengths=(7, 2, 5, 3), device=device)
    ids[:, :stem] = ids[0, :stem] * mask[:, :stem]
    return ids, mask


def adapt(model):
    with_adapter(model, None, 0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)  # or half of the gradients would be 0


def assert_same(model, found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    learnt, mix = [w for w in model.parameters() if w.requires_grad], torch.randn_like(found)
    gradients = [
        [g.to_dense() for g in torch.autograd.grad(side @ mix, learnt)] for side in (found, expected)
    ]
    torch.testing.assert_close(*gradients, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("stem", [0, 2, 7])
def test_log_probs_and_gradients_are_those_of_each_sequence_alone(model, stem, lora):
    if lora:
        adapt(model)
    (ids, mask), nodes = prompts(stem, model.device), nodes_of(EDGES)

    def alone(edge):
        whole = torch.cat([ids[edge.source][mask[edge.source] > 0], ids.new_tensor(edge.prefix)])
        return model(whole[None]).logits[0, -1].log_softmax(0)[edge.token]

    assert has_fast_path(model)
    for table in (
        fast_log_probs(model, ids, mask, nodes),
        plain.node_log_probs(model, ids, mask, nodes, SEQUENCES),
    ):
        assert_same(model, look_up(table, nodes, EDGES), torch.stack(list(map(alone, EDGES))))


def test_an_encoder_decoder_with_an_adapter_keeps_the_fast_path(family):
    adapt(model := tiny_model(family))
    asked, nodes = (model, *uneven_batch()), nodes_of(EDGES)
    tables = fast_log_probs(*asked, nodes), plain.node_log_probs(*asked, nodes, SEQUENCES)
    assert_same(model, *(look_up(table, nodes, EDGES) for table in tables))
    assert has_fast_path(model)


def test_gradient_checkpointing_changes_nothing(model):
    asked, nodes = (model.train(), *prompts(2, model.device)), nodes_of(EDGES)
    expected = look_up(plain.node_log_probs(*asked, nodes, SEQUENCES), nodes, EDGES)
    model.activation_checkpointing_enable()
    assert_same(model, look_up(fast_log_probs(*asked, nodes), nodes, EDGES), expected)
    torch.testing.assert_close(
        look_up(plain.node_log_probs(*asked, nodes, SEQUENCES), nodes, EDGES), expected
    )


def test_a_shared_beginning_is_read_once_and_a_source_with_no_edges_not_at_all():
    rows = [(3, 4, 5, 6), (3, 4, 9, 9, 9), (3, 4, 7)]
    layout = chat_pass.layout_of(rows, [(0, (8,)), (2, ())], torch.device("cpu"))
    assert layout.tokens.tolist() == [3, 4, 5, 6, 8, 7]


@pytest.mark.parametrize("beams", [1, 5])
@pytest.mark.parametrize("ends", [[EOS], [EOS, 6, 9]])
def test_beams_are_those_of_generate(model, beams, ends):
    model.generation_config.eos_token_id = ends
    (ids, mask), limits, expected = prompts(2, model.device), [9, 3, 40, 6], []
    for row, real, limit in zip(ids, mask, limits, strict=True):
        options = {"num_beams": beams, "num_return_sequences": beams, "max_new_tokens": limit}
        found = model.generate(row[real > 0][None], **options)[:, int(real.sum()) :].tolist()
        expected.append([t[: next((i + 1 for i, x in enumerate(t) if x in ends), None)] for t in found])
    assert beam_search(model, ids, mask, beams, limits) == expected
    assert plain.beam_search(model, ids, mask, beams, limits) == expected
    assert (
        beam_search(model, *(x.roll(2, 1)[2:3] for x in (ids, mask)), beams, 40) == expected[2:3]
    )  # left-padded


def test_each_sampled_token_is_the_one_that_its_number_picks(model):
    (ids, mask), seeds = prompts(2, model.device), [5, 6, 7, 8]
    found = search.sample(model, ids, mask, 6, 12, seeds)
    assert len({len(tokens) for own in found for tokens in own}) > 2  # so some ended before the others
    for row, real, own, seed in zip(ids, mask, found, seeds, strict=True):
        numbers = torch.rand(13, 6, generator=torch.Generator().manual_seed(seed))[1:].T
        for tokens, drawn in zip(own, numbers, strict=True):
            whole = torch.cat([row[real > 0], row.new_tensor(tokens[:-1])])
            sums = model(whole[None]).logits[0, -len(tokens) :].softmax(-1).cumsum(-1).cpu()
            assert (sums <= drawn[: len(tokens), None]).sum(1).tolist() == tokens
    assert search.sample(model, ids[2:3], mask[2:3], 6, 12, seeds[2:3]) == found[2:3]


WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}


@pytest.mark.parametrize(
    "family, changes, reason", [("qwen2", WINDOW, "sliding"), ("mistral", {}, "knows only")]
)
def test_other_models_train_by_the_plain_recipe_and_say_so(make, caplog, family, changes, reason):
    trainer = make(tiny_chat_model(family, **changes))
    assert trainer.train().global_step == 4 and reason in caplog.text


def test_the_check_catches_a_forward_that_the_tree_does_not_follow(model):
    model.register_forward_hook(lambda _, args, output: type(output)(logits=2 * output.logits))
    assert not has_fast_path(model)


def test_an_answer_ends_at_any_end_token_and_is_taught_the_templates():
    model, tokenizer = tiny_chat_model("llama", eos_token_id=[6, 9], pad_token_id=None), chat_tokenizer()
    tokenizer.eos_token = "<pad>"
    generator = load_generator(model, tokenizer)
    assert model.generation_config.eos_token_id == [EOS, PAD, 6, 9]
    assert generator.targets(["a b"]) == [(4, 5, EOS)] and generator.text((4, 5, 9)) == "a b"


@pytest.mark.parametrize("lora", [False, True])
def test_packed_weights_find_the_same_beams_and_leave_the_model_alone(model, lora, monkeypatch):
    if lora:
        adapt(model)
    asked, found = (model, *prompts(2, model.device), 3, 5), []
    for kernel in ("onednn_thin", "default"):
        monkeypatch.setenv("PPRLIB_KERNEL", kernel)
        found.append(search.beam_search(*asked))
    assert found[0] == found[1] == plain.beam_search(*asked)
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize("kind, stem", [("t5", 0), ("bart", 0), ("qwen3", 0), ("llama", 2), ("gpt2", 7)])
def test_as_on_a_gpu_attention_is_called_no_more_often_for_more_sources(monkeypatch, kind, stem):
    model = (tiny_chat_model if kind in CHAT_FAMILIES else tiny_model)(kind)
    asked, nodes = (model, *prompts(stem)), nodes_of(EDGES)
    expected = look_up(plain.node_log_probs(*asked, nodes, SEQUENCES), nodes, EDGES)
    monkeypatch.setattr(Bundles, "suit", staticmethod(lambda device: True))
    assert_same(model, look_up(fast_log_probs(*asked, nodes), nodes, EDGES), expected)

    attend, calls = F.scaled_dot_product_attention, []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or attend(*a, **k))
    fast_log_probs(*asked, nodes)
    for_all = len(calls)
    fast_log_probs(model, asked[1][:2], asked[2][:2], [(0, (5,)), (1, ())])
    assert 0 < for_all <= len(calls) - for_all
