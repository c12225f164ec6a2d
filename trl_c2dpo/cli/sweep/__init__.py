"""`trl-c2dpo sweep`: train a grid of runs, evaluate them alike, and compare them."""

from ..parser import Parser, split_config

HELP = """\
usage: trl-c2dpo sweep --config RECIPE_OR_YAML [--grid KEY=A,B ...] [--KEY VALUE ...]

train a run for each setting, evaluate all on the same held-out prompts, and say which is best

  --config              a YAML file or a packaged recipe, as for `train`; flags override it
  --grid                a key of `train` and its values; several are crossed
                        (default: c2_lambda at 0, at the recipe's value, and at ten times that)
  --gold_reward_model   what ranks the runs: a reward model, or module:function
  --judge_url           or a language model there, named by --judge_model
  --max_new_tokens      the longest reply (default: 256)
  --output_dir          where the runs, sweep.json and report.html go; the same command goes on after a stop
  --help-all            list every key: those of `train` and of `evaluate`"""


def main(argv: list[str]) -> int:
    if not argv or {"-h", "--help"} & set(argv):
        print(HELP)
        raise SystemExit(0 if argv else 2)
    flags, config = split_config(argv, is_sweep=True)
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--grid", action="extend", nargs="+")
    given, flags = parser.parse_known_args(flags)
    in_file = config.pop("grid", None)

    from ..training_command import launch
    from .plan import read_plan
    from .running import run_sweep

    plan = read_plan(flags, config, given.grid, in_file)
    launch("sweep", argv, plan.values)
    return run_sweep(plan)
