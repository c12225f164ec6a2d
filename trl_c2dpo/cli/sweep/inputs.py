"""A sweep's held-out prompts, and the checks that the runs in its folder are its own. Rank 0 alone calls these."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, cast

from datasets import Dataset, IterableDataset
from trl import ModelConfig

from ...data.columns import Row
from ...data.preparation import convert, text_only
from ...errors import InputError
from ...evaluation.prompts import read_prompts
from ...evaluation.trained_prompts import prompt_keys
from ...report import is_replaceable
from ...report.runs import is_run
from ...report.sources import SWEEP_FILE, SWEEP_VERSION
from ...rewards.functions import RewardFunction, import_function, names_function
from ...runs import identity
from ...runs.folder import FINISHED_FILE
from ...runs.resolved_config import plain, read_resolved_config
from ...system import ranks
from ...system.adapter_base import sample_files
from ...system.files import read_json, write_json
from ...system.fingerprint import hash_of
from ...system.loading import explaining_failure
from ..resuming import DATA_SETTINGS
from ..training_command import load_splits
from .plan import Plan

INPUTS_FILE = "sweep_inputs.json"
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 200  # of data that has no test split
STREAMED_ROWS = 10_000
# What a finished run must agree in, beside `identity.FIXED_SETTINGS`, the model's and the data's.
OTHER_SETTINGS = """
    num_train_epochs max_steps per_device_train_batch_size gradient_accumulation_steps load_best_model_at_end
    chat_template_path dataset_columns model_init_kwargs fdpo_reward_model fdpo_reward_label fdpo_margin
    fdpo_start_epoch fdpo_generation_kwargs metric_for_best_model
""".split()  # noqa: SIM905


class Inputs(NamedTuple):
    plan: Plan  # with other splits, if rows had to be held out
    prompts: list[Row]
    fingerprints: dict[str, str]


def read_inputs(plan: Plan) -> Inputs:
    train, load_held_out = load_splits(plan.values)
    if (held_out := load_held_out()) is None:
        return read_inputs(_holding_out(plan, getattr(train, "num_rows", 0)))
    if isinstance(held_out, IterableDataset):
        held_out = Dataset.from_list(list(held_out.take(STREAMED_ROWS)))
    trained, fingerprints = set(), {}
    if isinstance(train, Dataset):
        rows, _ = convert(text_only(train, "`sweep`"), "prompts", plan.evaluation.dataset_columns, "train")
        trained = prompt_keys(rows)
        batches = train.with_format("arrow").iter(1024)
        fingerprints["the training data"] = hash_of([hash_of(table.to_pylist()) for table in batches])
    runs = list(map(plan.values_of, plan.points))
    for name in {str(run[key]) for run in runs for key in ("model_name_or_path", "fdpo_reward_model") if run[key]}:
        fingerprints[f"`{name}`"] = _fingerprint(name)
    if not all((plan.folder(point) / FINISHED_FILE).exists() for point in plan.points):
        fingerprints["the number of ranks"] = str(ranks.world_size())
    return Inputs(plan, read_prompts(plan.evaluation, held_out, trained), fingerprints)


def require_free(folder: Path) -> None:
    if is_run(folder):
        raise InputError(f"{folder} holds a run of `train`. Choose another `--output_dir`.")
    if not is_replaceable(folder / "report.html"):
        raise InputError(f"The sweep would replace {folder / 'report.html'}. Choose another `--output_dir`.")
    if (folder / SWEEP_FILE).exists():
        read_json(folder / SWEEP_FILE, SWEEP_VERSION)  # raises if it is not ours


def claim(inputs: Inputs) -> None:
    """Raise if a run that has finished is not what this sweep would train. `train` checks the others itself."""
    plan, path = inputs.plan, inputs.plan.output_dir / INPUTS_FILE
    names = [*identity.FIXED_SETTINGS, *DATA_SETTINGS, *OTHER_SETTINGS]
    names += [field.name for field in dataclasses.fields(ModelConfig)]
    for point in plan.points:
        if ((folder := plan.folder(point)) / FINISHED_FILE).exists():
            before = {f"`{name}`": value for name, value in read_resolved_config(folder).items() if name in names}
            now = {f"`{name}`": value for name, value in plain(plan.values_of(point)).items()}
            identity.require_same(folder, before, now)
    has_finished = any(plan.output_dir.glob(f"*/{FINISHED_FILE}"))
    known = read_json(path, 1)["fingerprints"] if has_finished and path.exists() else {}
    if changed := [name for name, value in inputs.fingerprints.items() if known.get(name, value) != value]:
        raise InputError(
            f"The runs in {plan.output_dir} were trained before {' and '.join(changed)} changed. Put that back, or "
            f"choose another `--output_dir`. If the change does not touch training, delete {path}."
        )
    write_json(path, {"fingerprints": known | inputs.fingerprints}, 1)


def _fingerprint(name: str) -> str:
    """Of a function's file or a local model's weights. Raises if there is no such function or folder."""
    if names_function(name):
        return RewardFunction(import_function(name)).source_fingerprint() or ""
    with explaining_failure(name, "a model") as folder:
        return sample_files(Path(folder).glob("*.safetensors"))


def _holding_out(plan: Plan, rows: int) -> Plan:
    """The plan, with the last of the training rows as its test split."""
    values, config = plan.values, plan.evaluation
    split, test = cast(str, values["dataset_train_split"]), values["dataset_test_split"]
    count = min(int(rows * HELD_OUT_SHARE), MOST_HELD_OUT)
    if test != "test" or values["datasets"] or "[" in split or not split.startswith("train") or count < 2:
        raise InputError(
            f"A sweep needs held-out prompts, but the data has no `{test}` split. Name one with "
            "`--dataset_test_split`, which may be a slice such as `train[-200:]` that training leaves out."
        )
    print(f"The data has no test split, so its last {count:,} rows of {rows:,} are held out.")
    train, test = f"{split}[:-{count}]", f"{split}[-{count}:]"
    return dataclasses.replace(
        plan,
        values={**values, "dataset_train_split": train, "dataset_test_split": test},
        evaluation=dataclasses.replace(config, dataset_split=test),
    )
