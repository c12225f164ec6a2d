# accelerate launch scripts/pairs.py --config recipes/pythia_alpaca_pairs.yaml
# Hardware: 1 GPU of 24 GB; more share the work.
#
# The fDPO paper's chain: pythia_alpaca_sft, pythia_alpaca_pairs, pythia_alpaca_reward, pythia_alpaca_fdpo.
# The paper's mix: half low-quality and half high-quality pairs, labelled by its gold reward model.

model_name_or_path: runs/pythia_alpaca_sft
reward_model: OpenAssistant/reward-model-deberta-v3-large-v2
dataset_name: tatsu-lab/alpaca
output: runs/pythia_alpaca_pairs.jsonl

quality: mix
max_new_tokens: 64
