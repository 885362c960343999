"""Builders of tiny random models, and small helpers that several test files share."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

FAMILIES = ["t5", "gated_t5", "bart", "marian"]
CHAT_FAMILIES = ["llama", "qwen2", "qwen3", "gpt2"]
WORDS = "a b c d e f g h i j k l m n o p q paraphrase : Why not ?".split()  # noqa: SIM905
PAD, EOS, BOS = 0, 1, 2
NEVER = 999  # as the end token, no tiny model can write it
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


def tiny_model(family, seed=0, vocab_size=None, sharp=True, dropout=0.0, d_model=32):
    """`sharp` weights make the output depend on the input, and make candidates end at different lengths."""
    torch.manual_seed(seed)
    shared = {
        "vocab_size": vocab_size or len(VOCABULARY),
        "d_model": d_model,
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


def huge_model(tied=True, size=20.0):
    """A T5 with embeddings as large as a pretrained one's, and logits of the usual size."""
    model = tiny_model("t5", sharp=False, dropout=0.1)
    if not tied:  # as in Flan-T5
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    with torch.no_grad():
        model.get_input_embeddings().weight.normal_(std=size)
        if tied:
            model.decoder.final_layer_norm.weight.div_(size)
    return model


TEMPLATE = (
    "{% for m in messages %}<s> {{ {'system': 'p', 'user': 'q', 'assistant': 'o'}[m.role] }} : "
    "{{ m.content }} </s> {% endfor %}{% if add_generation_prompt %}<s> o : {% endif %}"
)


def chat_tokenizer(template=TEMPLATE):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()  # adds no EOS
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.chat_template = template
    return tokenizer


def tiny_chat_model(family, seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 64,
    }
    if family == "gpt2":
        sizes |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    else:
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 48, "tie_word_embeddings": family == "llama"}
    tokens = {"vocab_size": len(VOCABULARY), "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
    config = AutoConfig.for_model(family, initializer_range=0.2, **sizes | tokens | changes)
    return AutoModelForCausalLM.from_config(config).eval()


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
