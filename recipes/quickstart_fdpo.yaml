# trl-c2dpo train --config quickstart_fdpo
# Hardware: two CPU cores and 8 GB of memory, for a few minutes.
#
# The quickstart with the filter. Its pairs prefer a kind tone, so a sentiment classifier can be the reward.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: quickstart.jsonl
output_dir: runs/quickstart_fdpo

fdpo_reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
fdpo_reward_label: POSITIVE
fdpo_generation_kwargs: {max_new_tokens: 32}

c2_lambda: 2.0e-3
beta: 0.1

learning_rate: 1.0e-5
num_train_epochs: 3
per_device_train_batch_size: 8
logging_steps: 2
save_strategy: "no"
