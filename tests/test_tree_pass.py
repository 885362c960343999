from functools import partial

import pytest
import torch
from tiny import tiny_model, uneven_batch

from pprlib import beam_search
from pprlib.generation import plain, tree_pass
from pprlib.generation.fallback import has_fast_path
from pprlib.losses.baselines import brio_terms, mrt_terms
from pprlib.losses.edges import Group, likelihood, path, total_loss
from pprlib.losses.ppr import ppr_terms

LOSSES = {
    "mrt": lambda groups: mrt_terms(groups, 1.0, sharpness=0.5),
    "brio": brio_terms,
    "mle": lambda groups: [likelihood([group.reference for group in groups])],
    "ppr": ppr_terms,
    "ppr_ranking_alone": lambda groups: ppr_terms(groups, 0, 0, 1, pairs="all", value="mean"),
}


def groups_for(model, batch, num_beams):
    """With candidates cut at the limit, a duplicate, and a source that has no reference."""
    torch.manual_seed(0)
    found = [
        [tuple(t) for t in [*own, own[0]]] for own in beam_search(model, *batch, num_beams, [3, 12, 7, 5])
    ]
    references = [(5, 6, 7, 1), (), (8, 1), found[3][-1]]
    return [
        Group(own, torch.rand(len(own)).tolist(), ref) for own, ref in zip(found, references, strict=True)
    ]


@pytest.mark.parametrize("num_beams", [1, 6])
@pytest.mark.parametrize("loss", LOSSES)
def test_same_loss_and_gradients_as_the_plain_recipe(family, device, loss, num_beams):
    model, batch = tiny_model(family).to(device).train(), uneven_batch(device=device)
    groups = groups_for(model, batch, num_beams)
    terms, sequences = LOSSES[loss](groups), [[*group.candidates, group.reference] for group in groups]
    fast = total_loss(terms, partial(tree_pass.edge_log_probs, model, *batch))
    slow = total_loss(terms, partial(plain.edge_log_probs, model, *batch, sequences=sequences))
    torch.testing.assert_close(fast, slow, atol=1e-5, rtol=1e-6)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = [torch.autograd.grad(value, weights) for value in (fast, slow)]  # raises for an unused weight
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


def test_likelihood_is_the_loss_of_transformers(family):
    model, batch = tiny_model(family), uneven_batch()
    references = [(5, 6, 7, 1), (9, 1), (8, 8, 1), (1,)]
    labels = torch.tensor([[*tokens, *[-100] * (4 - len(tokens))] for tokens in references])
    loss = total_loss([likelihood(references)], partial(tree_pass.edge_log_probs, model, *batch))
    torch.testing.assert_close(loss, model(*batch, labels=labels).loss)


def test_only_the_needed_nodes_and_heads_are_computed():
    model, shapes = tiny_model("t5"), []
    for module in (model.decoder.final_layer_norm, model.lm_head):
        module.register_forward_hook(lambda _, args, out: shapes.append(out.shape[:-1].numel()))
    group = Group([(5, 6, 7, 8, 9, 1), (5, 6, 8, 8, 9, 1), (5, 6, 9, 9, 1)], [0.1, 0.9, 0.5])
    total_loss(
        ppr_terms([group], 0, 0), partial(tree_pass.edge_log_probs, model, *uneven_batch(lengths=(3,)))
    )
    assert shapes == [3, 1]
    assert not model.shared.sparse


def test_the_gradient_of_the_embedding_table_is_never_copied(family):
    model = tiny_model(family)
    table = model.get_output_embeddings().weight
    loss = tree_pass.edge_log_probs(model, *uneven_batch(), path(0, (5, 6, 1))).sum()
    with torch.profiler.profile(record_shapes=True) as profile:
        loss.backward()
    calls = [event.name for event in profile.events() if event.input_shapes[:1] == [list(table.shape)]]
    assert "aten::add_" in calls and "aten::copy_" not in calls
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight is table


def test_dropout_acts_in_the_decoder(family):
    model, batch = tiny_model(family, dropout=0.3), uneven_batch()
    model.get_decoder().train()
    first, second = (tree_pass.edge_log_probs(model, *batch, path(0, (5, 6, 1))) for _ in range(2))
    assert not torch.allclose(first, second)


def test_a_changed_model_falls_back_and_says_so_once(caplog):
    model, batch = tiny_model("bart"), uneven_batch()
    model.model.decoder.layers[0].register_forward_hook(lambda _, args, out: -out)
    for _ in range(2):
        assert beam_search(model, *batch, 3, 6) == plain.beam_search(model, *batch, 3, 6)
    assert not has_fast_path(model) and caplog.text.count("plain recipe") == 1
