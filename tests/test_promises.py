"""Every option of `transformers.Trainer` works, or is named before training."""

import inspect
from dataclasses import fields
from itertools import cycle

import pytest
import torch
from datasets import IterableDataset
from tiny import QUIET, share_of_a, tiny_tokenizer, weights
from transformers import Trainer, TrainingArguments

from pprlib import MLEConfig, MLETrainer, PPRConfig, PPRTrainer
from pprlib.training.promises import REFUSED, REFUSED_ARGUMENTS, UNUSED

# `Trainer`'s own loop, optimizer, loaders, logging and uploads see to these.
FIELDS = """output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type
lr_scheduler_kwargs warmup_steps optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon
optim_target_modules gradient_accumulation_steps average_tokens_across_devices max_grad_norm bf16 fp16 tf32
activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs
torch_compile torch_compile_backend torch_compile_mode use_cache torch_empty_cache_steps auto_find_batch_size
logging_strategy logging_steps logging_first_step log_on_each_node logging_nan_inf_filter log_level
log_level_replica disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id
trackio_static_space_id eval_strategy eval_steps eval_delay per_device_eval_batch_size eval_on_start
save_only_model save_strategy save_steps save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub
hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision load_best_model_at_end
metric_for_best_model greater_is_better ignore_data_skip restore_callback_states_from_checkpoint
full_determinism seed data_seed use_cpu accelerator_config dataloader_drop_last dataloader_num_workers
dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
dataloader_multiprocessing_context dataloader_in_order remove_unused_columns train_sampling_strategy
length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
ddp_backend ddp_timeout debug skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint
local_rank"""
ARGUMENTS = """self model args train_dataset eval_dataset processing_class compute_metrics callbacks
optimizers optimizer_cls_and_kwargs"""
METHODS = """get_learning_rates get_num_trainable_parameters get_optimizer_group log_metrics metrics_format
save_metrics save_state loss_is_scaled_for_ga create_accelerator_and_postprocess get_train_dataloader
get_resumed_dataloader get_eval_dataloader get_test_dataloader num_examples create_optimizer_and_scheduler
create_optimizer create_scheduler get_optimizer_cls_and_kwargs get_decay_parameter_names train training_step
compute_loss compute_loss_context_manager autocast_smart_context_manager get_batch_samples
set_initial_training_values get_total_train_batch_size get_sp_size get_cp_size get_tp_size evaluate end
predict save_model log store_flos floating_point_ops init_hf_repo create_model_card push_to_hub add_callback
pop_callback remove_callback is_local_process_zero is_world_process_zero"""
REFUSED_METHODS = ["evaluation_loop", "prediction_step", "hyperparameter_search", "call_model_init"]


def test_every_field_argument_and_method_is_classified():
    assert {one.name for one in fields(TrainingArguments)} <= {*FIELDS.split(), *REFUSED, *UNUSED}
    assert set(inspect.signature(Trainer.__init__).parameters) <= {*ARGUMENTS.split(), *REFUSED_ARGUMENTS}
    assert {name for name in vars(Trainer) if name[0] != "_"} <= {*METHODS.split(), *REFUSED_METHODS}


@pytest.mark.parametrize("name", REFUSED)
def test_a_field_that_cannot_work_is_refused(name):
    with pytest.raises(ValueError, match=f"with {name}:"):
        PPRConfig("x", **{name: 0.1})


def test_a_field_that_does_nothing_says_so(caplog):
    PPRConfig("x")
    assert not caplog.text
    PPRConfig("x", eval_accumulation_steps=2, eval_do_concat_batches=False)
    assert caplog.text.count("has no effect") == 2


def test_arguments_and_methods_that_cannot_work_are_refused(saved, rows, make):
    for name in REFUSED_ARGUMENTS:
        with pytest.raises(ValueError, match=name):
            MLETrainer(saved("t5"), train_dataset=rows, **{name: print})
    for name in REFUSED_METHODS[:2]:
        with pytest.raises(NotImplementedError, match=name):
            getattr(make(), name)()


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize(
    "settings",
    [
        {"torch_compile": True, "torch_compile_backend": "eager"},
        {"tf32": False, "auto_find_batch_size": True, "torch_empty_cache_steps": 1},
        {"dataloader_num_workers": 1, "skip_memory_metrics": False},
        {"eval_on_start": True, "per_device_eval_batch_size": 1},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_options_that_leave_the_result_alone(make, rows, settings):
    short = {"eval_dataset": rows[:3], "max_steps": 2, "mle_warmup_steps": 1}  # one step of each kind
    usual, changed = make(**short), make(**short | settings)
    usual.train(), changed.train()
    torch.testing.assert_close(weights(usual), weights(changed))


def sources_seen(make, **settings):
    seen = []

    def utility(sources, candidates):
        seen.append(list(dict.fromkeys(sources)))
        return share_of_a(sources, candidates)

    trainer = make(utility=utility, mle_warmup_steps=0, **settings)
    seen.clear()
    trainer.train()
    return seen


def test_grouping_by_length(make):
    first, *_ = sources_seen(make, train_sampling_strategy="group_by_length", max_steps=1)
    assert max(len(text.split()) for text in first) == 5
    assert len(sources_seen(make, train_sampling_strategy="batch_rebalance")) == 4


def test_an_endless_stream_is_read_as_far_as_needed(make, rows):
    stream = IterableDataset.from_generator(lambda: cycle(rows))
    seen = sources_seen(make, data=stream, max_steps=3)
    assert {text for step in seen for text in step} == {row["source"] for row in rows[:12]}


def test_predict_and_compute_metrics_see_the_same_outputs(saved, rows, tmp_path):
    seen = []

    def compute_metrics(found):
        seen.append([tiny_tokenizer(bos=True).batch_decode(ids, skip_special_tokens=True) for ids in found])
        return {"mine": len(found.predictions)}

    given = {"train_dataset": rows, "eval_dataset": rows[:3], "compute_metrics": compute_metrics}
    trainer = PPRTrainer(saved("bart"), PPRConfig(tmp_path, **QUIET), utility=share_of_a, **given)
    outputs, scores, metrics = trainer.predict(rows[:5])
    assert seen == [[outputs, [row["references"][0] for row in rows[:5]]]]
    assert scores == share_of_a(None, outputs) and metrics["test_mine"] == 5

    args = MLEConfig(
        tmp_path, **QUIET | {"save_strategy": "steps"}, max_steps=4, metric_for_best_model="mine"
    )
    (trainer := MLETrainer(saved("bart"), args, **given)).train()
    assert trainer.state.best_metric == 3 and trainer.predict(rows[:5]).scores == []


@pytest.mark.parametrize("older_way", [False, True])
def test_the_fast_path_survives_less_exact_products(make, older_way):
    if older_way:
        torch.set_float32_matmul_precision("high")
    else:
        torch.backends.cuda.matmul.fp32_precision = "tf32"  # as tf32=True does, where there is a GPU for it
    (trainer := make()).train()
    assert trainer._generator.is_fast and trainer.state.global_step == 4
