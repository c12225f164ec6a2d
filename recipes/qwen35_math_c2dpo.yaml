# accelerate launch scripts/train.py --config recipes/qwen35_math_c2dpo.yaml
# Hardware: 8 GPUs of 80 GB. A step has 64 pairs on 8 GPUs.
#
# A reasoning model, with the penalty and a checker as the filter's reward. Run qwen35_math_pairs first. No value was
# tuned, and replies of thousands of tokens may need a smaller lambda: compare some with `trl-c2dpo sweep`.

model_name_or_path: Qwen/Qwen3.5-9B
dataset_name: runs/qwen35_math_pairs.jsonl
output_dir: runs/qwen35_math_c2dpo

c2_lambda: 2.0e-5
beta: 0.1
max_length: 8192

# Every chosen reply is right, so no sample can beat one. This margin drops a problem once a sample is right too.
fdpo_reward_model: trl.rewards:accuracy_reward
fdpo_margin: -0.5
fdpo_start_epoch: 1  # the pairs were just sampled from this model
fdpo_generation_kwargs: {max_new_tokens: 7168}

learning_rate: 5.0e-7
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 3
per_device_train_batch_size: 1
gradient_accumulation_steps: 8

fsdp: true
fsdp_config: {version: 2, cpu_ram_efficient_loading: true}
ddp_timeout: 86400  # a rank that has finished its samples waits for the slowest
bf16: true
save_steps: 50
save_total_limit: 2
