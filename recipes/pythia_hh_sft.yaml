# accelerate launch scripts/sft.py --config recipes/pythia_hh_sft.yaml
# Hardware: 8 GPUs of 40 GB. A step has 64 rows on 8 GPUs.
#
# The fDPO paper's chain: pythia_hh_sft, pythia_hh_pairs, pythia_hh_reward, pythia_hh_fdpo.
# It trains on the chosen replies. For the paper's other set, pass --dataset_data_dir harmless-base here and to pairs.
# The rate and the length are our choice.

model_name_or_path: EleutherAI/pythia-2.8b
dataset_name: Anthropic/hh-rlhf
dataset_data_dir: helpful-base
output_dir: runs/pythia_hh_sft

max_length: 2048
learning_rate: 1.0e-5
num_train_epochs: 1
per_device_train_batch_size: 8

deepspeed: zero3.json
bf16: true
save_steps: 200
save_total_limit: 2
