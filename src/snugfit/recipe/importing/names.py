"""These tables list what other trainers call their settings.

Names are separated by spaces, and each matches the end of a key's dotted path. If a config has two names for one
setting, the one that is listed first is used.
"""

# These settings are copied unchanged to the recipe key that they are listed under.
SAME = {
    "model": "model_name_or_path base_model model_name model.name model.path model_id cli_args.model model",
    "output": "lora_dir training.output_dir cli_args.output_dir output_dir",
    "seed": "cli_args.seed seed",
    "data.system": "default_system default_system_message system_prompt",
    "data.max_length": "max_length max_seq_length max_seq_len sequence_len cutoff_len block_size model_max_length",
    "data.max_prompt_length": "max_prompt_length",
    "data.max_completion_length": "max_completion_length max_output_tokens",
    "data.max_validation_rows": "max_eval_samples",
    "data.sample": "max_train_samples max_samples",
    "tuning.adapter": "adapter_name_or_path lora_model_dir",
    "train.learning_rate": "learning_rate lr",
    "train.weight_decay": "weight_decay",
    "train.max_grad_norm": "max_grad_norm gradient_clipping",
    "train.keep_checkpoints": "save_total_limit",
}

# These settings need a rule to translate them. The rules refer to each by its key here, its "meaning".
OTHERS = {
    "objective": "stage rl method",
    "beta": "trl.beta pref_beta rl_beta dpo_beta beta",
    "loss": "pref_loss dpo_loss_type loss_type",
    "generations": "num_generations",
    "temperature": "temperature",
    "clip": "epsilon",
    "iterations": "num_iterations",
    "rewards": "reward_funcs",
    "reward_weights": "reward_weights",
    "reward_model": "reward_model process_reward_model num_labels center_rewards_coefficient",
    "distillation": "kd_trainer teacher_model_name_or_path",
    "other_objective": "desirable_weight undesirable_weight cpo_alpha normalize_advantages",
    "model_class": "model_type type_of_model task_type lora_task_type",
    "method": "finetuning_type adapter peft_type use_peft use_lora lora.enabled",
    "4bit": "load_in_4bit use_4bit",
    "bits": "quantization_bit",
    "rank": "lora_r lora_rank r rank",
    "alpha": "lora_alpha alpha",
    "rslora": "use_rslora peft_use_rslora",
    "dropout": "lora_dropout lora.dropout peft.dropout lora_config.dropout",
    "all_linear": "lora_target_linear",
    "targets": "lora_target_modules target_modules lora_target",
    "double_quant": "bnb_4bit_use_double_quant use_bnb_nested_quant double_quantization",
    "global_batch": "effective_batch_size target_global_batch_size global_batch_size train_batch_size",
    "micro_batch": "per_device_train_batch_size micro_batch_size train_micro_batch_size_per_gpu",
    "batch": "batch_size",
    "accumulation": "gradient_accumulation_steps gradient_accumulation",
    "devices": "world_size num_gpus num_processes nproc_per_node",
    "steps": "max_steps",
    "epochs": "num_train_epochs num_epochs epochs",
    "warmup_steps": "warmup_steps",
    "warmup_share": "warmup_ratio",
    "schedule": "lr_scheduler_type lr_scheduler",
    "optimizer": "optim optimizer",
    "pure_bf16": "pure_bf16",
    "bf16": "bf16 bf16.enabled",
    "fp16": "fp16 fp16.enabled",
    "dtype": "bnb_4bit_compute_dtype torch_dtype dtype",
    "eval_steps": "eval_steps",
    "save_steps": "save_steps",
    "no_shuffle": "disable_shuffling",
    "deepspeed": "deepspeed",
    "zero": "zero_optimization.stage hardware.zero_stage zero_stage",
    "zero_on_several": "multigpu.zero_stage",
    "fsdp": "fsdp fsdp_version",
    "offload_optimizer": "offload_optimizer.device",
    "offload_weights": "offload_param.device fsdp_config.fsdp_offload_params fsdp_config.offload_params",
    "trackers": "report_to",
    "project": "wandb_project",
    "entity": "wandb_entity",
    "run_name": "wandb_name run_name",
    "tensorboard": "use_tensorboard",
    "push": "push_to_hub",
    "repo": "hub_model_id",
    "private": "hub_private_repo",
    "template": "chat_template chat_template_jinja chat_template_path template prompt_template",
    "thinking": "enable_thinking",
    "earlier_thinking": "preserve_thinking",
    "rope_type": "rope_scaling",
    "rope_theta": "rope_theta",
    "max_position_embeddings": "max_position_embeddings",
    "overlong": "excess_length_strategy truncation_mode truncation_side",
    "packing": "packing sample_packing neat_packing",
    "dedup": "dataset_exact_deduplication",
    "validates": "eval_strategy evaluation_strategy",
    "train": "train_files train_file train_path data.train dataset_path data_path dataset.path dataset_name "
    "dataset.name dataset_id data_dir",
    "validation": "validation_file val_file eval_file val_path data.validation",
    "test": "test_file data.test",
    "hub_config": "dataset_config dataset_config_name",
    "hub_split": "dataset_train_split",
    "test_split": "dataset_test_split",
    "mixer_splits": "dataset_splits",
    "listed_train": "datasets",
    "listed_validation": "test_datasets",
    "named_train": "dataset",
    "named_validation": "eval_dataset",
    "named_folder": "dataset_dir",
    "text_column": "dataset_text_field text_field",
    "train_share": "train_ratio train_split",
    "validation_share": "val_set_size val_size val_ratio validation_split_ratio validation_split val_split "
    "test_split_size",
    "test_share": "test_ratio test_split",
}

# These settings are ignored, for the reason that they are listed under.
NOT_NEEDED = {
    "the planner uses only as much gradient checkpointing and offloading as is needed": "gradient_checkpointing "
    "gradient_checkpointing_kwargs.* activation_offloading use_unsloth_gc",
    "snugfit has its own attention and loss kernels": "attn_implementation use_flash_attention flash_attention "
    "flash_attn xformers_attention sdp_attention use_liger_kernel enable_liger_kernel use_unsloth tf32 use_cache "
    "liger_rope liger_rms_norm liger_glu_activation liger_fused_linear_cross_entropy",
    "rows are always packed without padding, and train.batch_size counts rows, not packs": "packing eval_packing "
    "sample_packing eval_sample_packing packing_strategy neat_packing padding_free group_by_length padding_side "
    "pad_to_sequence_len pad_to_multiple_of pad_token",
    "the validation batch is sized to fit in memory": "per_device_eval_batch_size eval_batch_size "
    "eval_accumulation_steps",
    "every step is logged": "logging_steps logging_strategy logging_first_step logging_dir log_level plot_loss "
    "steps_per_print disable_tqdm wall_clock_breakdown",
    "train.eval_every and train.save_every set these, and a run always validates and saves at its end": "do_eval "
    "eval_strategy evaluation_strategy save_strategy evals_per_epoch saves_per_epoch",
    "the data is tokenized once, into a cache that notices changes": "dataloader_num_workers dataset_num_proc "
    "dataloader_pin_memory preprocessing_num_workers dataset_processes overwrite_cache dataset_prepared_path "
    "remove_unused_columns",
    "the data's format is detected": "dataset_format data.format",
    "`seed` decides the order of the rows and the split": "dataset_mixture.seed",
    "snugfit samples in its own process; to sample with vLLM, set objective.sampler=vllm": "use_vllm vllm.* vllm_mode "
    "vllm_server_host vllm_server_port vllm_server_timeout vllm_gpu_memory_utilization vllm_tensor_parallel_size",
    "the reference model is the base model without the new adapter, so it takes no memory": "precompute_ref_log_probs",
    "some responses of every step are written to rollouts.jsonl": "log_completions num_completions_to_print",
    "the same command resumes a run": "resume_from_checkpoint auto_resume auto_resume_from_checkpoints "
    "overwrite_output_dir",
    "the model's files say which classes load it": "model_type type_of_model tokenizer_type is_llama_derived_model",
    "the device is found by itself; `hardware.gpu` names another": "device device_map local_rank ddp ddp_timeout "
    "ddp_find_unused_parameters",
    "`fit.sharding` is all that snugfit needs to know about sharding": "fsdp_config.* gradient_bucket_size "
    "prefetch_bucket_size zero_optimization.* zero_allow_untested_optimizer bf16.* fp16.*",
    "snugfit manages the device's memory itself": "empty_step_interval torch_empty_cache_steps low_cpu_mem_usage",
    "a merged model is written afterwards, by `snugfit export --format merged`": "merged_dir merge.enabled "
    "merge.output_dir",
    "it is about quantizing the finished model, not about training": "awq_dir quantization.bits group_size",
    "it is a record of the earlier run, not a setting": "manifest.counts.* manifest.token_stats.* created_at "
    "manifest.sft_trainer.* manifest.sdft_trainer.* manifest.config.output_dir",
    "it belongs to the earlier run's command line or machine": "cache_dir output_root dry_run do_train strict "
    "wandb_mode",
    "the best model is the result if it is better beyond noise, as train.result says": "load_best_model_at_end",
    "a secret does not belong in a recipe; `hf auth login` stores a token": "hub_token hf_token token hf_hub_token",
}

# snugfit has no key for these settings. Each entry says what snugfit always does, and lists the values that ask for
# just that. Any other value is reported as unsupported.
FIXED: dict[str, tuple[str, tuple[object, ...]]] = {
    "trust_remote_code": ("an import never lets a model's code run; pass trust_remote_code=true yourself", (False,)),
    "load_in_8bit use_8bit": ("train.int8=all keeps the base in 8 bits, and tuning.method=qlora in 4", (False,)),
    "quantization.enabled": ("the finished model is not quantized; see `snugfit export`", (False,)),
    "bnb_4bit_quant_type quantization_type": ("4-bit weights are NF4", ("nf4",)),
    "quantization_method": ("4-bit weights come from bitsandbytes", ("bnb", "bitsandbytes")),
    "task_type lora_task_type": ("only causal language models are trained", ("causal_lm",)),
    "bias lora_bias": ("an adapter trains no biases", ("none",)),
    "use_dora peft_use_dora": ("adapters are plain LoRA", (False,)),
    "modules_to_save lora_modules_to_save additional_target": ("name these modules in tuning.targets instead", ()),
    "adam_beta1": ("beta1 is 0.9", (0.9,)),
    "adam_beta2": ("beta2 is 0.999", (0.999,)),
    "adam_epsilon": ("epsilon is 1e-8", (1e-8,)),
    "label_smoothing dpo_label_smoothing pref_ftx": ("the loss is plain DPO", (0,)),
    "reward_funcs reward_weights reward_model_name_or_path": (
        "`objective.reward` is the tasks' tests, or functions of yours, each given as file.py:name",
        (),
    ),
    "f_divergence_type": ("the loss is plain DPO", ("reverse_kl",)),
    "epsilon_high": ("`objective.clip` is the same in both directions", ()),
    "mix_strategy": ("the data sets are joined, and each row is used once in an epoch", ("concat",)),
    "top_p repetition_penalty": ("responses are sampled with a temperature only", (1,)),
    "top_k min_p": ("responses are sampled with a temperature only", (0, -1)),
    "steps_per_generation generation_batch_size": ("each step samples its own responses", ()),
    "scale_rewards": ("rewards are scaled by their group's standard deviation", (True, "group")),
    "importance_sampling_level": ("each token has its own importance ratio", ("token",)),
    "mask_truncated_completions": ("a response that is cut off is trained on too", (False,)),
    "label_smoothing_factor neftune_noise_alpha": ("the loss is plain cross-entropy", (0,)),
    "train_on_inputs train_on_prompt": ("only answers are trained on", (False,)),
    "completion_only_loss": ("only answers are trained on", (True,)),
    "assistant_only_loss": ("in a chat, only the assistant's turns are trained on, and not the user's", (True,)),
    "mask_history": ("every assistant turn is trained on", (False,)),
    "streaming dataset_streaming": ("the data is read whole", (False,)),
    "save_only_model": ("checkpoints are complete", (False,)),
    "underflow_overflow debug": ("values that are not finite are always caught, but not traced", (False,)),
    "model_revision revision_of_model": ("the main revision is used; download another into a folder", ("main",)),
    "torch_compile": ("the norms, RoPE, gates and loss are compiled on a CUDA card, as fit.compile says", (False,)),
}
