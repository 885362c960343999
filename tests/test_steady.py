"""A GPU's search: its steps of one shape on any device, and their recording where there is a GPU."""

import copy
import gc
import weakref

import pytest
import torch
from tiny import CHAT_FAMILIES, FAMILIES, NEVER, tiny_chat_model, tiny_model, uneven_batch

from pprlib.generation import fallback, plain, search, steady
from pprlib.generation.adapters import with_adapter

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=FAMILIES + CHAT_FAMILIES)
def model(request):
    return (tiny_model if request.param in FAMILIES else tiny_chat_model)(request.param)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(search, "_is_steady", lambda device: True)


@pytest.fixture
def replays(monkeypatch):
    played, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: played.append(1) or replay(graph))
    return played


@pytest.mark.parametrize("beams, limits", [(1, 2), (1, [9, 3, 40, 6]), (5, [9, 3, 40, 6]), (30, 3)])
def test_beams_are_those_of_generate(model, device, as_on_a_gpu, beams, limits):
    as_on_a_gpu()
    asked = (model.to(device), *uneven_batch(device=device), beams, limits)
    found, expected = search.beam_search(*asked), plain.beam_search(*asked)
    most = beams if device == "cpu" else 5  # a GPU's rounding may swap near ties further down
    assert [own[:most] for own in found] == [own[:most] for own in expected]


def test_samples_are_those_of_a_cpu(model, device, as_on_a_gpu):
    asked = (6, [12, 2, 30, 7], [5, 6, 7, 8])
    expected = search.sample(model, *uneven_batch(), *asked)
    as_on_a_gpu()
    assert search.sample(model.to(device), *uneven_batch(device=device), *asked) == expected


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_a_long_search_changes_shape_only_when_its_room_doubles(kind, device, as_on_a_gpu, monkeypatch):
    model = tiny_model(kind) if kind == "t5" else tiny_chat_model(kind, max_position_embeddings=256)
    model.generation_config.eos_token_id = NEVER
    asked, shapes, call = (3, [150, 20], [1, 2]), [], steady.Replay.__call__
    expected = search.sample(model, *uneven_batch(lengths=(4, 2)), *asked)

    def watched(replay, work, *inputs):
        shapes.append((replay, *(x.shape for x in inputs)))
        return call(replay, work, *inputs)

    as_on_a_gpu()
    monkeypatch.setattr(steady.Replay, "__call__", watched)
    assert search.sample(model.to(device), *uneven_batch(lengths=(4, 2), device=device), *asked) == expected
    recordings = 3 + (kind == "t5")  # its first step has a single beam
    assert len(shapes) >= 149 and len(set(shapes)) == len({own[0] for own in shapes}) == recordings


def test_a_finished_source_does_not_run_past_the_models_positions(device, as_on_a_gpu):
    model = tiny_chat_model("gpt2").to(device)
    model.generation_config.eos_token_id = NEVER
    as_on_a_gpu()
    found = search.beam_search(model, *uneven_batch(lengths=(60, 2), device=device), 2, [3, 50])
    assert [len(own[0]) for own in found] == [3, 50]


def test_a_search_frees_its_tree_without_the_garbage_collector(model, device, as_on_a_gpu, monkeypatch):
    trees, make = [], search._tree
    as_on_a_gpu()
    monkeypatch.setattr(search, "_tree", lambda *asked: trees.append(weakref.ref(t := make(*asked))) or t)
    gc.disable()
    try:
        search.beam_search(model.to(device), *uneven_batch(device=device), 2, 6)
        assert trees[0]() is None
    finally:
        gc.enable()


@needs_a_gpu
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
def test_replays_follow_the_weights_and_reserve_no_more_memory(model, replays, monkeypatch, bf16, lora):
    if lora:
        with_adapter(model, None, 0)
    model.generation_config.eos_token_id = NEVER
    asked, found, reserved = (*uneven_batch(device="cuda"), 4, 12), [], []
    for _ in range(6):
        for weight in model.cuda().parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.02)
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            found.append((copy.deepcopy(model).cpu(), search.beam_search(model, *asked)))
        reserved.append(torch.cuda.memory_reserved())
    assert len(replays) >= 6 * 9 and reserved[-1] <= reserved[2]
    monkeypatch.setattr(steady.Replay, "__call__", lambda replay, work, *inputs: work(*inputs))
    for then, beams in found:
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            assert search.beam_search(then.cuda(), *asked) == beams


@needs_a_gpu
def test_a_model_that_waits_for_the_gpu_is_not_recorded(replays):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    asked = (tiny_chat_model("llama", rope_parameters=rope).cuda(), *uneven_batch(device="cuda"), 3, 9)
    assert search.beam_search(*asked) == plain.beam_search(*asked)
    assert not replays and torch.cuda.get_sync_debug_mode() == 0


@needs_a_gpu
def test_a_program_can_record_its_own_graph_after_a_search(replays):
    search.beam_search(tiny_model("t5").cuda(), *uneven_batch(device="cuda"), 3, 9)
    assert replays
    x = torch.zeros(3, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.add_(1)
    graph.replay()
    assert x.tolist() == [1, 1, 1]


def test_a_full_gpu_is_not_taken_for_an_unknown_model(monkeypatch):
    def full(*asked):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model = tiny_model("t5")
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(fallback, "fast_log_probs", full)
        fallback.has_fast_path(model)
    assert fallback.has_fast_path(model)


def test_the_check_of_the_fast_path_is_not_compiled(monkeypatch):
    model, compiling = tiny_model("t5"), []
    monkeypatch.setattr(fallback, "_obstacle", lambda model: compiling.append(torch.compiler.is_compiling()))
    torch.compile(lambda x: x * fallback.has_fast_path(model), backend="eager")(torch.ones(1))
    assert compiling == [False]
