# accelerate launch scripts/train.py --config recipes/olmo2_13b_c2dpo.yaml
# Hardware: 8 GPUs of 80 GB. A step has 128 pairs on 8 GPUs.
#
# The C2-DPO paper gives the model and the data. Lambda and beta are those of its Zephyr run and the alignment handbook;
# the rate, the batch and the length are open-instruct's.

model_name_or_path: allenai/OLMo-2-1124-13B-SFT
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
dataset_test_split: test_prefs
output_dir: runs/olmo2_13b_c2dpo

c2_lambda: 2.0e-4
c2_constraint: log
c2_norm: l2
beta: 0.01
max_length: 2048

learning_rate: 5.0e-7
lr_scheduler_type: linear
warmup_steps: 0.1
num_train_epochs: 1
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
per_device_eval_batch_size: 4

deepspeed: zero3.json
bf16: true
precompute_ref_log_probs: true
eval_strategy: epoch
save_steps: 100
save_total_limit: 2
