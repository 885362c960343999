"""Builders of tiny random models, and small helpers that several test files share."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

FAMILIES = ["t5", "gated_t5", "bart", "marian"]
WORDS = "a b c d e f g h i j k l m n o p q paraphrase : Why not ?".split()  # noqa: SIM905
PAD, EOS, BOS = 0, 1, 2
VOCABULARY = ["<pad>", "</s>", "<s>", "<unk>", *WORDS]
QUIET = {"disable_tqdm": True, "save_strategy": "no", "per_device_train_batch_size": 4, "max_new_tokens": 5}


def tiny_tokenizer(bos=False):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if bos else "$A </s>", special_tokens=[("</s>", EOS), ("<s>", BOS)]
    )
    markers = {"bos_token": "<s>", "cls_token": "<s>", "sep_token": "</s>"} if bos else {}
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", **markers
    )


def tiny_model(family, seed=0, vocab_size=None, sharp=True, dropout=0.0):
    """`sharp` weights make the output depend on the input, and make candidates end at different lengths."""
    torch.manual_seed(seed)
    shared = {
        "vocab_size": vocab_size or len(VOCABULARY),
        "d_model": 32,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
    }
    if "t5" in family:
        gated = (
            {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if family == "gated_t5" else {}
        )
        sizes = {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 3, "relative_attention_num_buckets": 8}
        config = AutoConfig.for_model(
            "t5", decoder_start_token_id=PAD, dropout_rate=dropout, **sizes, **shared, **gated
        )
    else:
        sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
        config = AutoConfig.for_model(
            family,
            decoder_start_token_id=EOS if family == "bart" else PAD,
            bos_token_id=BOS if family == "bart" else None,
            forced_eos_token_id=EOS,
            max_position_embeddings=64,
            scale_embedding=family != "bart",
            dropout=dropout,
            init_std=0.15 if sharp else 0.05,
            **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
            **shared,
        )
    model = AutoModelForSeq2SeqLM.from_config(config).eval()
    with torch.no_grad():
        if "t5" in family:
            model.lm_head.weight.mul_(0.2)
            if sharp:
                model.lm_head.bias = torch.nn.Parameter(
                    torch.eye(config.vocab_size)[EOS] * (1.5 if gated else 0.3)
                )
            model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.normal_()
        elif sharp:
            model.final_logits_bias.normal_(std=0.3)[0, EOS] = 1.0 if family == "bart" else 2.5
    if family == "bart":
        model.generation_config.forced_bos_token_id = BOS
    if family == "marian":
        model.generation_config.bad_words_ids = [[PAD]]
    return model


def uneven_batch(seed=0, lengths=(7, 2, 5, 3), device="cpu"):
    random = torch.Generator().manual_seed(seed)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return (torch.randint(4, len(VOCABULARY), mask.shape, generator=random) * mask).to(device), mask.to(
        device
    )


def share_of_a(sources, candidates):
    """A toy utility: at its best for the output `a a a`."""
    return [text.split().count("a") / max(3, len(text.split())) for text in candidates]


def flags(parameters):
    """A run's parameters as the command line takes them."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in parameters.items() if value is not None]


def weights(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])
