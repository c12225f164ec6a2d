# accelerate launch scripts/pairs.py --config recipes/qwen35_math_pairs.yaml
# Hardware: 8 GPUs of 80 GB. A server samples far faster: add `--model_url http://localhost:8000/v1`.
#
# The pairs of qwen35_math_c2dpo: of four samples, a right solution against a wrong one. A problem that is always or
# never solved gives no pair. The checker needs the `math` extra.

model_name_or_path: Qwen/Qwen3.5-9B
dataset_name: trl-lib/DeepMath-103K
max_prompts: 20000
output: runs/qwen35_math_pairs.jsonl

reward_model: trl.rewards:accuracy_reward
quality: high
best_of: 4
max_new_tokens: 7168
