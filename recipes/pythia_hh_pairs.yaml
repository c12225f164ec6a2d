# accelerate launch scripts/pairs.py --config recipes/pythia_hh_pairs.yaml
# Hardware: 1 GPU of 24 GB; more share the work.
#
# The fDPO paper's chain: pythia_hh_sft, pythia_hh_pairs, pythia_hh_reward, pythia_hh_fdpo.
# The paper's realistic mix: HH's own pairs, with low-quality ones sampled for half of its prompts.

model_name_or_path: runs/pythia_hh_sft
reward_model: OpenAssistant/reward-model-deberta-v3-large-v2
dataset_name: Anthropic/hh-rlhf
dataset_data_dir: helpful-base
output: runs/pythia_hh_pairs.jsonl

quality: low
sampled_share: 0.5
max_new_tokens: 64
