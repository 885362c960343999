import pytest
import torch
from tiny import BOS, EOS, tiny_model

from pprlib.generation.decoding import generate
from pprlib.generation.fitting import check_limits, count_unknown
from pprlib.generation.loading import load_generator


def test_candidates_and_labels_line_up(saved, family):
    generator, row = load_generator(saved(family)), {"source": "a b"}
    (target,) = generator.targets(["c d e"])
    assert target[-1] == EOS and (target[0] == BOS) == (family == "bart")
    batch, optimizer = generator.encode([row]), torch.optim.Adam(generator.model.parameters(), lr=1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        generator.model(batch.input_ids, labels=torch.tensor([target])).loss.backward()
        optimizer.step()
    assert generator.beams(batch, 1) == [[target]]
    assert generate(generator, [row]) == [["c d e"]]


def test_the_limit_follows_the_source_up_to_the_models(saved):
    limits = load_generator(saved("bart")).encode([{"source": "a " * n} for n in (2, 30, 600)]).limits
    assert limits == [11, 53, 62]


def test_outputs_come_back_in_order_whatever_the_batch(saved, rows):
    generator = load_generator(tiny_model("marian"), load_generator(saved("marian")).tokenizer)
    together = generate(generator, rows, 2)
    assert together == [generate(generator, [row], 2)[0] for row in rows] and len(set(map(str, together))) > 1


def test_the_prefix_is_saved_with_the_model(saved, tmp_path):
    assert [load_generator(saved(kind)).prefix for kind in ("t5", "bart")] == ["paraphrase: ", ""]
    generator = load_generator(saved("t5"), prefix="")
    generator.model.save_pretrained(tmp_path)
    assert load_generator(tmp_path, generator.tokenizer).prefix == ""


def test_constraints_follow_the_source_behind_eos(saved):
    generator = load_generator(saved("marian"))
    ids = generator.encode([{"source": "a b", "constraints": ["c", "d e"]}]).input_ids[0]
    assert generator.tokenizer.convert_ids_to_tokens(ids) == ["a", "b", "</s>", "c", "</s>", "d", "e", "</s>"]


def test_unknown_characters_are_counted_once(saved, caplog):
    rows = [{"source": "Șeful a"}, {"source": "a", "references": ["{name}"]}, {"source": "b"}]
    assert count_unknown(load_generator(saved("t5")), rows) == 2 and "2 of 3 rows" in caplog.text


def test_a_language_that_the_model_cannot_read_is_refused(saved):
    with pytest.raises(ValueError, match="knows the language"):
        count_unknown(
            load_generator(saved("t5")), [{"source": "今日は雨です。"}, {"source": "猫が好きです。"}]
        )


def test_a_limit_that_would_cut_the_references_is_pointed_out(saved, caplog):
    generator = load_generator(saved("t5"))
    check_limits(generator, [{"source": "a b", "references": ["a b c"]}])
    assert not caplog.text
    check_limits(generator, [{"source": "a b", "references": ["a b c " * 9]}])
    assert "Set max_new_tokens" in caplog.text


def test_wrong_models(saved, tmp_path):
    with pytest.raises(ValueError, match="not an encoder-decoder"):
        load_generator(saved("bert"))
    with pytest.raises(ValueError, match="Can't load the model .*save_pretrained"):
        load_generator(tmp_path / "missing")
    with pytest.raises(ValueError, match="processing_class"):
        load_generator(tiny_model("t5"))
