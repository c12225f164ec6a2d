# trl-c2dpo train --config quickstart
# Hardware: two CPU cores and 8 GB of memory, for a few minutes.
#
# The pairs are model-written and model-labelled: an encouraging reply is preferred to a dismissive one. They are short,
# so lambda is ten times the default. Add `--c2_lambda 0 --output_dir runs/dpo` to see what plain DPO does.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: quickstart.jsonl
output_dir: runs/quickstart

c2_lambda: 2.0e-3
beta: 0.1

learning_rate: 1.0e-5
num_train_epochs: 3
per_device_train_batch_size: 8
logging_steps: 2
save_strategy: "no"
