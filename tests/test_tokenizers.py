"""What a model can't learn or write is mended or named before training."""

import shutil

import pytest
from tiny import QUIET, chat_tokenizer, share_of_a, tiny_model, tiny_tokenizer
from transformers import AutoTokenizer, BertConfig, EncoderDecoderConfig, EncoderDecoderModel

from pprlib import MLEConfig, MLETrainer, PPRConfig, PPRTrainer, load_model
from pprlib.generation.decoding import batches


def taught(tmp_path, model, tokenizer, reference):
    args = MLEConfig(tmp_path, **QUIET, max_steps=100, learning_rate=0.02)
    data = [{"source": "a b", "references": [reference]}]
    trainer = MLETrainer(model, args, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(tmp_path)
    return load_model(tmp_path)(["a b"])[0]


def test_a_folder_with_no_tokenizer(tmp_path, rows):
    tiny_model("t5").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no tokenizer"):
        MLETrainer(str(tmp_path), train_dataset=rows)


def test_a_marker_that_was_added_as_a_special_token_is_written(tmp_path):
    tokenizer, model = tiny_tokenizer(), tiny_model("t5", sharp=False)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<TOWN>", "<SPARE>"]})
    with pytest.raises(ValueError, match="'<TOWN>'.*resize_token_embeddings"):
        taught(tmp_path, model, tokenizer, "<TOWN> b")
    model.resize_token_embeddings(len(tokenizer))
    assert taught(tmp_path, model, tokenizer, "<TOWN> b") == "<TOWN> b"
    stored = AutoTokenizer.from_pretrained(tmp_path)
    assert stored.decode(stored.encode("<SPARE> <TOWN>"), skip_special_tokens=True) == "<TOWN>"


def test_a_tokenizer_that_adds_no_end_token(tmp_path):
    assert taught(tmp_path, tiny_model("t5", sharp=False), chat_tokenizer(None), "c d") == "c d"


def test_a_line_break_that_the_model_cannot_write(make, caplog):
    make(data=[{"source": "a", "references": ["b\nc"]}, {"source": "a\nb", "references": ["c"]}])
    assert "1 of 2 rows hold characters" in caplog.text


def test_an_encoder_decoder_made_of_two_berts(tmp_path, rows, caplog):
    tokenizer = tiny_tokenizer(bos=True)
    tokenizer.eos_token = None
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = EncoderDecoderConfig.from_encoder_decoder_configs(
        *(BertConfig(vocab_size=len(tokenizer), **sizes) for _ in range(2)),
        decoder_start_token_id=2,
        eos_token_id=1,
        pad_token_id=0,
    )
    args = PPRConfig(tmp_path, **QUIET, max_steps=2, num_beams=2)
    given = {"utility": share_of_a, "train_dataset": rows, "processing_class": tokenizer}
    assert PPRTrainer(EncoderDecoderModel(config), args, **given).train().global_step == 2
    assert "plain recipe" in caplog.text


def test_long_sources_are_counted_and_the_limit_can_be_set(make, rows, caplog, tmp_path):
    data = [*rows, {"source": "a " * 600, "references": ["b"]}]
    make(data=data)
    assert "1 of 25 sources are cut to 512 tokens. max_length" in caplog.text
    make(data=data, max_length=700).save_model(tmp_path / "model")
    assert load_model(tmp_path / "model")._generator.encode(data).input_ids.shape[1] == 601
    with pytest.raises(ValueError, match="only 64 positions"):
        make("bart", max_length=700)


def test_one_long_row_does_not_pad_the_short_ones():
    rows = [{"source": "a" * 20_000}, *[{"source": "short"}] * 127]
    assert batches(rows, 128) == [list(range(1, 128)), [0]]


def test_a_card_names_the_first_model_and_survives_any_prefix(make, saved, tmp_path):
    first = shutil.copytree(saved("t5"), tmp_path / "first")
    (first / "README.md").write_text("---\nbase_model: someone/tiny\n---\n")
    trainer = make(tiny_model("t5").from_pretrained(first), prefix="a|`b ")
    trainer.save_model(folder := tmp_path / "second")
    card = (folder / "README.md").read_text()
    assert "base_model: someone/tiny" in card and r"| prefix | ``'a\|`b '`` |" in card
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode
