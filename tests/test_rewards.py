import math

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForSequenceClassification

from trl_c2dpo.errors import InputError, RunError
from trl_c2dpo.rewards import Reward
from trl_c2dpo.rewards.agreement import agreement
from trl_c2dpo.rewards.scores import Cut
from trl_c2dpo.system import loading

PROMPTS = [pair["prompt"] for pair in tiny.pairs(6)]
REPLIES = [pair["chosen"] for pair in tiny.pairs(5)] + [""]


def classifier(kind="llama", **config):
    settings = {"num_labels": 1, "initializer_range": 0.3, **config}
    return tiny.model(kind, auto=AutoModelForSequenceClassification, **settings).eval()


def pair_tokenizer():
    tokenizer = tiny.tokenizer(chat=False)
    tokenizer.add_special_tokens({"cls_token": "[CLS]", "sep_token": "[SEP]"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 259), ("[SEP]", 260)]
    )
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    return tokenizer


def alone(model, inputs):
    with torch.no_grad():
        return model(**{name: torch.tensor([value]) for name, value in inputs.items()}).logits[0]


def close(expected):
    return pytest.approx([float(value) for value in expected], abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("pad_id", [0, 2, 7, None])
def test_a_decoders_score_is_that_of_the_text_alone(kind, pad_id):
    model, tokenizer = classifier(kind, pad_token_id=pad_id), tiny.tokenizer(chat=False)
    tokenizer.padding_side = "left"
    expected = [alone(model, tokenizer(p + r + "<|im_end|>")) for p, r in zip(PROMPTS, REPLIES, strict=True)]
    assert Reward((model, tokenizer)).score(PROMPTS, REPLIES) == close(expected)


def test_conversations_go_through_the_reward_models_own_template():
    model, tokenizer = classifier(), tiny.tokenizer()
    prompts = [[{"role": "user", "content": text}] for text in PROMPTS]
    replies = [[{"role": "assistant", "content": text}] for text in REPLIES]
    expected = [alone(model, tokenizer.apply_chat_template(p + r)) for p, r in zip(prompts, replies, strict=True)]
    assert Reward((model, tokenizer)).score(prompts, replies) == close(expected)


@pytest.mark.parametrize("kind", ["bert", "deberta-v2"])
def test_an_encoder_reads_a_text_pair(kind):
    model, tokenizer = classifier(kind, type_vocab_size=2, pooler_hidden_size=32), pair_tokenizer()
    pairs = tokenizer(PROMPTS, REPLIES)
    expected = [alone(model, {name: rows[i] for name, rows in pairs.items()}) for i in range(6)]
    reward = Reward((model, tokenizer))
    assert reward.score(PROMPTS, REPLIES) == close(expected)
    prompts = [[{"role": "user", "content": text}] for text in PROMPTS]
    assert reward.score(prompts, [[{"role": "assistant", "content": text}] for text in REPLIES]) == close(expected)


def test_overlong_input_loses_the_start_of_the_prompt():
    decoder, tokenizer = classifier("gpt2", max_position_embeddings=12), tiny.tokenizer()
    assert Reward((decoder, tokenizer)).score(["0123456789"], ["reply"]) == close(
        alone(decoder, tokenizer("456789reply<|im_end|>"))
    )
    tokenizer.bos_token = "<|im_start|>"
    assert Reward((decoder, tokenizer)).score(["<|im_start|>0123456789"], ["reply"]) == close(
        alone(decoder, tokenizer("<|im_start|>56789reply<|im_end|>"))
    )
    encoder, tokenizer = classifier("bert", max_position_embeddings=12), pair_tokenizer()
    assert Reward((encoder, tokenizer)).score(["0123456789"] * 2, ["reply", "a very long reply"]) == close(
        [alone(encoder, tokenizer("6789", "reply")), alone(encoder, tokenizer("6789", "a ver"))]
    )


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
@pytest.mark.parametrize(
    ("prompt", "replies", "read", "cuts"),
    [
        ("0123456", ["abc", "a"], ("0123456", "abc", "a"), [(0, 0, True), (0, 0, True)]),
        ("01234567", ["a", "abcd"], ("234567", "a", "abcd"), [(2, 0, True), (2, 0, True)]),
        ("01", ["abcdefghijkl", "a"], ("01", "abcdefgh", "a"), [(0, 4, True), (0, 0, True)]),
        ("01234567", ["abcdefghijk", "a"], ("34567", "abcde", "a"), [(3, 6, False), (3, 0, True)]),
        ("0123456789X", ["abcde", "a"], ("6789X", "abcde", "a"), [(6, 0, False), (6, 0, False)]),
    ],
)
def test_rivals_share_ten_tokens_with_the_same_part_of_their_prompt(kind, prompt, replies, read, cuts):
    is_pair = kind == "bert"
    model = classifier(kind, max_position_embeddings=13 if is_pair else 11)
    tokenizer = pair_tokenizer() if is_pair else tiny.tokenizer()
    scores = Reward((model, tokenizer)).compare([prompt] * 2, replies, [0, 0], [0, 0], {})
    inputs = [tokenizer(read[0], text) if is_pair else tokenizer(f"{read[0]}{text}<|im_end|>") for text in read[1:]]
    assert [score.value for score in scores] == close(alone(model, one) for one in inputs)
    assert [score.cut for score in scores] == [Cut(*cut) for cut in cuts]


def test_a_cut_chat_still_ends_as_its_template_does():
    model, tokenizer = classifier(max_position_embeddings=64), tiny.tokenizer()
    prompt = [{"role": "user", "content": "Hi"}]
    room = 64 - len(tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": ""}])["input_ids"])
    long, cut = ([{"role": "assistant", "content": ("abc" * 40)[:end]}] for end in (None, room))
    expected = alone(model, tokenizer.apply_chat_template(prompt + cut))
    assert Reward((model, tokenizer)).score([prompt], [long]) == close(expected)


def test_the_fingerprint_is_of_the_weights_and_the_input(tmp_path):
    def fingerprint(seed=0, label=0, **changes):
        tokenizer = tiny.tokenizer()
        for name, value in changes.items():
            setattr(tokenizer, name, value)
        return Reward((classifier(seed=seed, num_labels=2), tokenizer), label).fingerprint()

    others = [fingerprint(1), fingerprint(label=1), fingerprint(model_max_length=9), fingerprint(chat_template=None)]
    assert len({fingerprint(), *others}) == 5
    classifier(num_labels=2).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert Reward(tmp_path, 0).fingerprint() == fingerprint() and Reward(len).fingerprint() is None


def test_several_outputs_need_a_label():
    model, tokenizer = classifier(num_labels=3, id2label={0: "bad", 1: "fair", 2: "good"}), tiny.tokenizer()
    with pytest.raises(InputError, match=r"3 outputs \(bad, fair, good\)"):
        Reward((model, tokenizer))
    with pytest.raises(InputError, match="Did you mean `good`"):
        Reward((model, tokenizer), "god")
    logits = alone(model, tokenizer("ab<|im_end|>"))
    for label in ("good", 2, "2"):
        assert Reward((model, tokenizer), label).score(["a"], ["b"]) == close([logits.softmax(-1)[2].logit()])
    model.config.problem_type = "regression"
    assert Reward((model, tokenizer), "good").score(["a"], ["b"]) == close([logits[2]])


def test_a_loaded_model_is_left_as_it_was(tmp_path):
    classifier(pad_token_id=None, attention_dropout=0.5).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path).train()
    config, rng = model.config.to_dict(), torch.get_rng_state()
    assert Reward(model).score(PROMPTS, REPLIES) == Reward(tmp_path).score(PROMPTS, REPLIES)
    assert model.config.to_dict() == config and torch.equal(torch.get_rng_state(), rng)
    assert all(module.training for module in model.modules()) and all(p.requires_grad for p in model.parameters())


def test_what_is_not_a_reward_model_is_refused(tmp_path, model_dir):
    classifier().save_pretrained(tmp_path / "bare")
    for spec, message in [
        (model_dir, "not a reward model: it has no weights for score.weight"),
        ((tiny.model(), tiny.tokenizer()), "sequence classifier"),
        (tmp_path / "absent", "no such folder"),
        (tmp_path, "Cannot load"),
        (tmp_path / "bare", "no tokenizer"),
        (classifier(), r"\(model, tokenizer\)"),
        (3, "A reward is"),
    ]:
        with pytest.raises(InputError, match=message):
            Reward(spec)


def test_a_policy_loads_whole_or_as_an_adapter(tmp_path, model_dir):
    base, _ = loading.load_policy(model_dir)
    ids = {"input_ids": [5, 6, 7]}
    assert torch.equal(alone(base, ids), alone(tiny.model(), ids))
    adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    model, tokenizer = loading.load_policy(tmp_path)
    assert torch.equal(alone(model, ids), alone(adapted, ids)) and tokenizer.chat_template == tiny.CHAT_TEMPLATE


def test_a_function_gets_the_columns_that_it_takes():
    def narrow(prompts, completions, answer):
        return np.array([reply == right for reply, right in zip(completions, answer, strict=True)])

    async def wide(completions, **columns):
        return [len(columns)] * len(completions)

    columns = {"answer": ["x", "z"], "topic": [1, 2]}
    assert Reward(narrow).score(["a", "b"], ["x", "y"], **columns) == [1.0, 0.0]
    assert Reward(wide).score(["a", "b"], ["x", "y"], **columns) == [3.0, 3.0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: [1, math.nan], "nan for row 41"),
        (lambda: torch.tensor([math.inf, 1]), "inf for row 40"),
        (lambda: [1, None], "None for row 41"),
        (lambda: [1, "2"], "'2' for row 41"),
        (lambda: [[1, 2], [3, 4]], "row 40"),
        (lambda: [1], "1 scores for 2 replies"),
        (lambda: 1.0, "one number for each"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_score_is_an_error(result, message):
    with pytest.raises(RunError, match=message):
        Reward(lambda **_: result()).score(["a", "b"], ["x", "y"], rows=[40, 41])


def test_agreement_by_hand():
    found = agreement([1, 0, 0, 0, 5], [0, 2, 1, 3, 5], [9, 3, 4, 1, 7], [4, 5, 3, 8, 2])
    lead, longer = np.array([1, -2, -1, -3, 0]), np.array([5, -2, 1, -7, 5])
    assert (found.pairs, found.accuracy, found.p_value) == (5, pytest.approx(0.3), pytest.approx(5 / 16))
    assert found.length_correlation == pytest.approx(np.corrcoef([*lead, *-lead], [*longer, *-longer])[0, 1])
    assert not found.worse_than_chance and "30.0% of 5 training pairs" in str(found)


@pytest.mark.parametrize(
    ("right", "ties", "wrong", "worse"),
    [(0, 0, 7, True), (0, 500, 0, False), (4950, 0, 5050, False), (4800, 0, 5200, True), (0, 0, 0, False)],
)
def test_only_a_significant_deficit_is_worse_than_chance(right, ties, wrong, worse):
    zeros = [0] * (right + ties + wrong)
    found = agreement([1] * right + [0] * ties + [-1] * wrong, zeros, zeros, zeros)
    assert found.worse_than_chance is worse and found.length_correlation == 0
