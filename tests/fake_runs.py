"""Run folders in the trainer's formats, with made-up numbers."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from trl_c2dpo.system.files import write_json


def history(steps, chosen, rejected, base=0.3, penalty=0.01):
    """Logs that move in a straight line from the start of training to the given ends."""
    return [
        {
            "step": step,
            "displacement/chosen": chosen * step / steps,
            "displacement/rejected": rejected * step / steps,
            "displacement/chosen_fell": float(chosen < 0),
            "c2/base_loss": 0.693 + (base - 0.693) * step / steps,
            "c2/penalty": penalty * step / steps,
            "rewards/accuracies": 0.5 + (0.693 - base) * step / steps,
        }
        for step in range(1, steps + 1)
    ]


def write_state(folder, logs, step=None, max_steps=None):
    folder.mkdir(parents=True, exist_ok=True)
    step = len(logs) if step is None else step
    state = {"global_step": step, "max_steps": max_steps or step, "log_history": logs}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def write_run(
    folder, ratios=((-1.0, -5.0), (-3.0, -7.0), (1.0, -6.0)), steps=10, text="text", c2_lambda=2e-4, more=(), **ends
):
    """`more` has further entries of displacement.json."""
    write_state(folder, history(steps, -2.0, -8.0, **ends))
    texts = {f"{name}_text": f"{name} {text}" for name in ("prompt", "chosen", "rejected")}
    pairs = [{"row": i, "chosen": w, "rejected": r, **texts} for i, (w, r) in enumerate(ratios)]
    settings = {"beta": 0.1, "c2_lambda": c2_lambda, "c2_constraint": "log", "c2_norm": "l2", "loss_type": ["sigmoid"]}
    settings |= dict(more)
    write_json(folder / "displacement.json", {"step": steps, **settings, "pairs_total": 40, "pairs": pairs}, 1)
    return folder


def write_decisions(folder, pairs=40, epochs=3, text="text"):
    """Returns the rows of each pass."""
    rng = random.Random(0)
    left, passes = {row: rng.gauss(1, 1) for row in range(pairs)}, []
    (folder / "fdpo/decisions").mkdir(parents=True)
    for epoch in range(epochs):
        rewards = {row: rng.gauss(-0.5, 1) for row in left}
        rows = [
            {"format_version": 1, "row": row, "epoch": epoch, "cut_off": row % 4 == 0, "kept": reward <= left[row]}
            | {"sample_reward": reward, "chosen_reward": left[row]}
            | {name: f"{name} {epoch}/{row} {text}" for name in ("prompt", "chosen", "sample")}
            for row, reward in rewards.items()
        ]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"fdpo/decisions/epoch-{epoch:04d}.parquet")
        left = {row["row"]: row["chosen_reward"] for row in rows if row["kept"]}
        passes.append(rows)
    write_json(folder / "fdpo/reward_check.json", {"pairs": pairs, "accuracy": 0.75, "length_correlation": None}, 1)
    return passes


def write_evaluated(folder, model, after, before=None, **results):
    """An evaluation of `model`. `after` and `before` have each prompt's score, or its (score, text, ended)."""
    before = [0.0] * len(after) if before is None else before
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "samples.jsonl").open("w") as file:
        for role, samples in (("model", after), ("baseline", before)):
            for row, one in enumerate(samples):
                score, text, ended = one if isinstance(one, tuple) else (one, f"A fair reply, number {row}.", True)
                record = {"role": role, "row": row, "prompt": f"Prompt {row}", "reply": text, "ended": ended}
                print(json.dumps({"format_version": 1, **record, "length": len(text), "gold_score": score}), file=file)
    settings = {"model": str(model.resolve()), "checkpoints": [], "baseline": "start/model", "kl": 1.5}
    write_json(folder / "results.json", settings | {"gold_reward_model": "gold", "judge": "gold"} | results, 1)
    return folder
