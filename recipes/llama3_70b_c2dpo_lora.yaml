# accelerate launch scripts/train.py --config recipes/llama3_70b_c2dpo_lora.yaml
# Hardware: 8 GPUs of 80 GB, and 200 GB of host memory. A step has 128 pairs on 8 GPUs.
#
# LoRA on FSDP2. Lambda, beta, the rate and the data are those of zephyr_c2dpo_qlora; nothing was tuned for this model.
# The model needs an access request on the Hub. The reference is the same weights with the adapter off.

model_name_or_path: meta-llama/Llama-3.3-70B-Instruct
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
dataset_test_split: test_prefs
output_dir: runs/llama3_70b_c2dpo_lora

dtype: bfloat16  # of the frozen weights; the adapter keeps fp32 master weights
use_peft: true
lora_r: 16
lora_alpha: 16
lora_dropout: 0.0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

c2_lambda: 2.0e-4
beta: 0.01
max_length: 2048

learning_rate: 5.0e-6
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 1
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
per_device_eval_batch_size: 2

fsdp: true
fsdp_config: {version: 2, cpu_ram_efficient_loading: true}  # one rank reads the weights, and hands out the shards
ddp_timeout: 7200  # the others wait for it
bf16: true
eval_strategy: epoch
save_steps: 50
save_total_limit: 2
