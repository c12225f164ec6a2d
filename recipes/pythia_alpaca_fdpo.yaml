# accelerate launch scripts/train.py --config recipes/pythia_alpaca_fdpo.yaml
# Hardware: 8 GPUs of 40 GB. A step has 64 pairs on 8 GPUs.
#
# The fDPO paper's chain: pythia_alpaca_sft, pythia_alpaca_pairs, pythia_alpaca_reward, pythia_alpaca_fdpo.
# The settings are those of the official code, which gives them for Pythia-1.4B only. For its DPO baseline, pass
# --fdpo_reward_model '' --num_train_epochs 5.

model_name_or_path: runs/pythia_alpaca_sft
dataset_name: runs/pythia_alpaca_pairs.jsonl
output_dir: runs/pythia_alpaca_fdpo

fdpo_reward_model: runs/pythia_alpaca_reward
fdpo_generation_kwargs: {max_new_tokens: 64}

c2_lambda: 0
beta: 0.1
max_length: 2048

optim: rmsprop
learning_rate: 1.0e-6
lr_scheduler_type: constant
num_train_epochs: 10
per_device_train_batch_size: 8

deepspeed: zero3.json
bf16: true
save_steps: 200
save_total_limit: 2
