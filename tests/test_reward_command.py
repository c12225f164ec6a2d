import json

import pytest
import tiny
import torch
from test_rewards import pair_tokenizer
from transformers import AutoModel
from trl import RewardTrainer

from trl_c2dpo.cli import main
from trl_c2dpo.rewards import Reward


def train(tmp_path, model, rows, *flags):
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    places = ["--dataset_name", tmp_path / "pairs.jsonl", "--output_dir", tmp_path / "proxy"]
    return main(["reward", "--model_name_or_path", *map(str, [model, *places, "--save_strategy", "no", *flags])])


def as_chat(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}


@pytest.mark.parametrize("kind", ["chat", "plain", "no template", "lora", "encoder"])
def test_the_filter_scores_what_training_scored(tmp_path, monkeypatch, kind):
    """With a rate of zero, equal scores mean equal tokens, segments, truncation and pooling."""
    base, rows = tmp_path / "base", tiny.pairs(8)
    if kind == "encoder":
        tiny.model("bert", auto=AutoModel, initializer_range=0.3).save_pretrained(base)
        pair_tokenizer().save_pretrained(base)
    else:
        tiny.model("gpt_neox", pad_token_id=None, initializer_range=0.3).save_pretrained(base)
        tokenizer = tiny.tokenizer(chat=kind == "chat")
        tokenizer.pad_token = None
        tokenizer.save_pretrained(base)
    rows[0]["prompt"] *= 20
    rows = list(map(as_chat, rows)) if kind in ("chat", "no template") else rows
    seen, compute_loss = [], RewardTrainer.compute_loss

    def spy(self, model, inputs, **_):
        loss, outputs = compute_loss(self, model, inputs, return_outputs=True)
        seen.extend(outputs.logits[:, 0].tolist())
        return loss

    monkeypatch.setattr(RewardTrainer, "compute_loss", spy)
    flags = ["--learning_rate", 0, "--num_train_epochs", 1, "--max_length", 60]
    if kind == "encoder":
        flags += ["--model_init_kwargs", '{"attention_probs_dropout_prob": 0}']
    assert train(tmp_path, base, rows, *flags, *(["--use_peft"] if kind == "lora" else [])) == 0
    prompts, replies = ([row[name] for row in rows] for name in ("prompt", "chosen"))
    replies, pairs = replies + [row["rejected"] for row in rows], [*range(8)] * 2
    scores = [one.value for one in Reward(tmp_path / "proxy").compare(prompts * 2, replies, pairs, pairs, {})]
    assert sorted(scores) == pytest.approx(sorted(seen), abs=1e-4)
    assert torch.tensor(scores).std() > 0.01


def test_the_proxy_learns_the_preference(tmp_path, model_dir):
    assert train(tmp_path, model_dir, tiny.pairs(64), "--learning_rate", 1e-2) == 0
    prompts, chosen, rejected = zip(*(row.values() for row in tiny.pairs(16, seed=1)), strict=True)
    reward = Reward(tmp_path / "proxy")
    assert min(reward.score(prompts, chosen)) > max(reward.score(prompts, rejected))


def test_the_accuracy_on_a_test_split_is_reported_without_being_asked_for(tmp_path, model_dir, capsys):
    held_out = tiny.pairs(11, seed=1)
    for row in held_out[:3]:
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    (tmp_path / "data").mkdir()
    for name, rows in (("train", tiny.pairs(32)), ("test", held_out + tiny.pairs(2))):
        (tmp_path / f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert train(tmp_path, model_dir, [], "--learning_rate", 1e-2, "--dataset_name", tmp_path / "data") == 0
    prompts, chosen, rejected = zip(*(row.values() for row in held_out), strict=True)
    reward = Reward(tmp_path / "proxy")
    right = sum(a > b for a, b in zip(reward.score(prompts, chosen), reward.score(prompts, rejected), strict=True))
    assert 0 < right < 11 and f"Held-out accuracy: {right / 11:.1%} of 11 pairs" in capsys.readouterr().out
    assert json.loads((tmp_path / "proxy/reward_check.json").read_text())["accuracy"] == pytest.approx(right / 11)
