# trl-c2dpo sweep --config capitals
# Hardware: two CPU cores and 8 GB of memory, for a few minutes.
#
# The case that the penalty is for: the two replies of a pair differ in one city. The facts are model-written, and no
# place is in two splits. Beta and lambda are Zephyr's, and nothing is tuned; docs/reproduction.md has tuned runs.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: capitals
output_dir: runs/capitals

c2_lambda: 2.0e-4
beta: 0.01

learning_rate: 2.0e-5
num_train_epochs: 3
per_device_train_batch_size: 8
bf16: false
logging_steps: 2
save_strategy: "no"

sweep:
  grid: {c2_lambda: [0, 2.0e-4]}
  gold_reward_model: trl_c2dpo.rewards:contains_answer
  max_new_tokens: 20
  num_samples: 3
