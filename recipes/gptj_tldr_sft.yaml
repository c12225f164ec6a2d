# accelerate launch scripts/sft.py --config recipes/gptj_tldr_sft.yaml
# Hardware: 8 GPUs of 80 GB. A step has 128 posts on 8 GPUs.
#
# The step before gptj_tldr_c2dpo. The rate, the warm-up and the length are trlx's; the batch is our choice.

model_name_or_path: EleutherAI/gpt-j-6b
dataset_name: trl-lib/tldr
dataset_test_split: validation
output_dir: runs/gptj_tldr_sft

max_length: 550
learning_rate: 1.0e-5
warmup_steps: 100
num_train_epochs: 1
per_device_train_batch_size: 16

deepspeed: zero3.json
bf16: true
eval_strategy: epoch
save_steps: 200
save_total_limit: 2
