"""Bad settings fail as the config is made, with the fix named."""

import subprocess
import sys

import pytest
from trl import DPOConfig

from trl_c2dpo import C2DPOConfig, C2DPOTrainer
from trl_c2dpo.errors import InputError


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"c2_lambda": -1}, "`c2_lambda` is -1. Set it to 0 or"),
        ({"c2_lambda": float("nan")}, "`c2_lambda` is nan"),
        ({"beta": 0}, "`beta` is 0. Set it above 0"),
        ({"loss_type": "sigmiod"}, "Did you mean `sigmoid`"),
        ({"loss_type": []}, "empty"),
        ({"c2_norm": "l3"}, "l2, l1"),
        ({"c2_constraint": "linear"}, "log, identity"),
        ({"pack_pairs": "maybe"}, "auto, true, false"),
        ({"label_smoothing": 0.5}, "below 0.5"),
        ({"loss_type": "dpop", "f_divergence_type": "forward_kl"}, "reverse_kl"),
        ({"loss_type": "plackett_luce", "use_weighting": True}, "use_weighting"),
        ({"fdpo_generation_kwargs": "{max_new_tokens: 3}"}, "Write JSON"),
        ({"fdpo_generation_kwargs": {"max_new_token": 3}}, "max_new_tokens"),
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "Turn one of them off"),
        ({"eval_gold_reward_model": "gold"}, "eval_strategy"),
    ],
    ids=str,
)
def test_bad_settings(settings, named):
    with pytest.raises(InputError, match=named):
        C2DPOConfig("out", use_cpu=True, **settings)


def test_a_plain_config_is_checked_before_the_model_loads():
    with pytest.raises(InputError, match="`beta` is -1"):
        C2DPOTrainer("no/such-model", args=DPOConfig("out", use_cpu=True, beta=-1))


def test_the_package_needs_no_optional_part():
    hide = "import sys; sys.modules.update(deepspeed=None, bitsandbytes=None, openai=None)"
    use = "from trl_c2dpo import *; print(C2DPOConfig('out').c2_lambda)"
    assert (
        subprocess.run([sys.executable, "-c", f"{hide}; {use}"], capture_output=True, text=True).stdout == "0.0002\n"
    )
