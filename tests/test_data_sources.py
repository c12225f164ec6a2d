"""Files as people save them give the same rows as a clean one, or an error that names the place."""

import gzip
import json
import os

import datasets
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from PIL import Image

from trl_c2dpo.data import load, standardize
from trl_c2dpo.errors import InputError

ROWS = [
    {"prompt": "Café, or thé?", "chosen": "007", "rejected": "None"},
    {"prompt": 'Say "when"\nnow', "chosen": "2001-02-03", "rejected": "1,50"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator):
    text = 'prompt~chosen~rejected\n"Café, or thé?"~007~None\n"Say ""when""\nnow"~2001-02-03~"1,50"\n'
    return text.replace("~", separator)


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def marked(name, count=2):
    return Dataset.from_list([{**ROWS[0], "prompt": f"{name}{i}"} for i in range(count)])


FILES = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.jsonl.gz": JSONL,
    "blank_lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "array.json": json.dumps(ROWS, indent=1),
    "array.jsonl": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in ROWS)) for name in ROWS[0]}),
    "commas.CSV": table(","),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "pipes.csv.gz": table("|"),
    "title.csv": "Pairs, March;;\n;;\n" + table(";"),
    "typed.csv": table(", "),
    "hint.csv": "sep=;\n" + table(";"),
    "blank_rows.csv": "\n" + table(",").replace("None\n", "None\n\n,,\n") + ",,\n",
    "spare_columns.csv": table(",").replace("rejected\n", "rejected,,\n").replace("None\n", "None,,\n"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("mark", "line_end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_text_stays_text(tmp_path, name, mark, line_end):
    assert list(load(saved(tmp_path / name, mark + FILES[name].replace("\n", line_end)))) == ROWS


def test_values_of_mixed_types_are_not_retyped(tmp_path):
    values = ["007", 7, 7.5, "null", "[1]", None, {"a": "1"}, [0.1 + 0.2]]
    rows = [{"prompt": "p", "chosen": value, "rejected": "r", "note": value} for value in values[:6]]
    rows += [{"prompt": "p", "chosen": "c", "rejected": "r", "note": values[6]}]
    raw = load(saved(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))))
    assert list(raw) == rows
    for pairs in (standardize(raw), standardize(raw.to_iterable_dataset())):
        assert [row["chosen"] for row in pairs] == ["007", "7", "7.5", "null", "[1]", "c"]
        assert [row["note"] for row in pairs] == [*values[:5], values[6]]


def test_a_column_may_first_appear_late(tmp_path):
    late = json.dumps({**ROWS[0], "system": "Be brief."})
    pairs = standardize(load(saved(tmp_path / "a.jsonl", JSONL * 600 + late)))
    assert pairs[1200]["prompt"][0] == {"role": "system", "content": "Be brief."}


def test_lists_keyed_by_prompt(tmp_path):
    file = saved(tmp_path / "a.json", json.dumps({"Post": {"responses": [" a", " b"], "rewards": [1, 7]}}))
    assert list(standardize(load(file), "lists")) == [
        {"prompt": "Post", "responses": [" b", " a"], "scores": [7, 1], "source_row": 0}
    ]


@pytest.mark.parametrize("dump", [json.dumps, repr])
def test_messages_in_a_spreadsheet_cell(tmp_path, dump):
    prompt = [{"role": "user", "content": "Hi"}]
    cell = dump(prompt).replace('"', '""')
    assert standardize(load(saved(tmp_path / "a.csv", f'prompt,chosen,rejected\n"{cell}",a,b')))[0]["prompt"] == prompt


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "a', "a.jsonl, line 4"),
        ("a.json", JSONL + '{"prompt": "a', "a.json, line 3"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "a.json, line 3"),
        ("a.jsonl", JSONL + '"text"', "line 3 is not a JSON object"),
        ("a.jsonl", JSONL + '{"prompt": "\\ud83d"}', "line 3 holds .* half of a character"),
        ("a.csv", table(",") + "a,b,c,d\n", "a.csv, line 5 has 4 cells"),
        ("a.csv", table(",") + 'a,"b,c\nd,e,f\n', "a.csv, line 5 has a quotation mark"),
        ("a.csv", "prompt,chosen,chosen\na,b,c", "two columns are called `chosen`"),
        ("a.csv", table(",").encode("cp1252"), "line 2 is not UTF-8"),
        ("a.tsv", table("\t").encode("utf-16"), "line 1 is not UTF-8"),
        ("a.csv", "prompt,chosen,rejected\n", "has no rows"),
        ("a.json", "", "has no rows"),
        ("a.parquet", "text", "a.parquet is not Parquet"),
        ("a.xlsx", "PK", r"\.csv"),
        pytest.param("a.jsonl.gz", JSONL + "x" * 10_000_001, "line 3 is larger than the limit", id="huge"),
    ],
)
def test_broken_files(tmp_path, name, content, words):
    with pytest.raises(InputError, match=words):
        load(saved(tmp_path / name, content))


def test_a_cut_off_download(tmp_path):
    file = saved(tmp_path / "a.jsonl.gz", JSONL)
    file.write_bytes(file.read_bytes()[:-12])
    with pytest.raises(InputError, match="not a complete gzip file"):
        load(file)


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(InputError, match="no file or folder data/pairs.jsonl"):
        load("data/pairs.jsonl")


@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_file_edited_in_place_is_read_again(tmp_path, whole_folder):
    file = saved(tmp_path / "train.jsonl", JSONL)
    source, before = tmp_path if whole_folder else file, file.stat()
    assert standardize(load(source))[0]["chosen"] == "007"
    saved(file, JSONL.replace("007", "008"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert standardize(load(source))[0]["chosen"] == "008"


def test_a_lone_source_is_never_its_own_held_out_data(tmp_path):
    rows = marked("a", 10)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "a.parquet", tmp_path / "saved"):
        assert list(load(source, "train_prefs")) == list(load(source, streaming=True)) == list(rows)
        assert load(source, "test", held_out=True) is None
        assert load(source, "test[:5]", held_out=True) is None
        assert list(load(source, "train[:80%]")["prompt"]) == [f"a{i}" for i in range(8)]
        assert list(load(source, "train[-2:]", held_out=True)["prompt"]) == ["a8", "a9"]


@pytest.mark.parametrize("readme", [False, True])
def test_a_folder_in_the_hubs_layout(tmp_path, readme):
    splits = ("train_prefs", "test_prefs", "train_sft")
    for split in splits:
        marked(split).to_parquet(tmp_path / f"data/{split}-00000-of-00001.parquet")
    if readme:
        files = "".join(f"  - split: {split}\n    path: data/{split}-*\n" for split in splits)
        saved(tmp_path / "README.md", f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n")
    for suffix in ("", "_prefs"):
        assert list(load(tmp_path, f"train{suffix}")) == list(marked("train_prefs"))
        assert list(load(tmp_path, f"test{suffix}", held_out=True)) == list(marked("test_prefs"))
    with pytest.raises(InputError, match="Did you mean `train_sft`"):
        load(tmp_path, "train_sf")


def test_folders(tmp_path):
    for part in ("helpful", "harmless"):
        for split in ("train", "test"):
            saved(tmp_path / f"hh/{part}/{split}.jsonl.gz", json.dumps({"prompt": f"{part} {split}"}))
    assert list(load(tmp_path / "hh", data_dir="helpful")) == [{"prompt": "helpful train"}]
    assert list(load(tmp_path / "hh", "test", data_dir="harmless", held_out=True)) == [{"prompt": "harmless test"}]

    DatasetDict(train=marked("a"), test=marked("b")).save_to_disk(tmp_path / "saved")
    assert list(load(tmp_path / "saved", "test_prefs", held_out=True)) == list(marked("b"))
    assert load(tmp_path / "saved", "validation", held_out=True) is None


@pytest.mark.parametrize("name", ["test.jsonl", "heldout.jsonl", "Test.jsonl", "train_test.jsonl"])
def test_held_out_files_never_reach_training(tmp_path, name):
    saved(tmp_path / "pairs.jsonl", JSONL)
    saved(tmp_path / name, JSONL)
    with pytest.raises(InputError, match="no split `train`|looks held out"):
        load(tmp_path)


def test_files_named_after_finer_splits(tmp_path):
    for split in ("train_prefs", "train_sft"):
        marked(split).to_json(tmp_path / f"{split}.jsonl")
    assert list(load(tmp_path, "train_prefs")) == list(marked("train_prefs"))


def test_a_saved_folder_is_left_as_it_was(tmp_path):
    images = [Image.new("RGB", (2, 2), "red")] * 2
    marked("a").add_column("n", [0, 1]).map(lambda row: {"image": images[row["n"]]}).save_to_disk(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert standardize(load(tmp_path))[1]["image"].getpixel((0, 0)) == (255, 0, 0)
    assert sorted(tmp_path.rglob("*")) == before


def test_parquet_from_pandas(tmp_path):
    pd.DataFrame(ROWS).astype({"chosen": "category"}).assign(kind=pd.Categorical(["a", "b"])).to_parquet(
        tmp_path / "a.parquet"
    )
    assert list(standardize(load(tmp_path / "a.parquet"))) == [
        {**row, "kind": "ab"[i], "source_row": i} for i, row in enumerate(ROWS)
    ]


def test_a_replys_leading_space_is_kept(tmp_path):
    file = saved(tmp_path / "a.csv", " Prompt , Chosen , Rejected\nLeft or, right, up")
    assert standardize(load(file))[0]["chosen"] == " right"


def test_hub_options_are_passed_on(monkeypatch):
    calls = []

    def hub(*args, **options):
        calls.append((args, options))
        return DatasetDict(train_prefs=marked("a"), test_prefs=marked("b"))

    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert list(load("org/name", "train[:1]", config="c", data_dir="d")) == list(marked("a", 1))
    assert calls == [(("org/name", "c"), {"data_dir": "d", "streaming": False})]


def test_shared_files(shared):
    def replies(name):
        return [(row["chosen"], row["rejected"]) for row in standardize(load(shared / "cases" / name))]

    assert replies("excel_semicolons.csv") == [("1,5", "2"), ("None", "N/A")]
    assert replies("dates.jsonl") == [("1969-07-20", "1996-07-20")]
    with pytest.raises(InputError, match="broken_line_2.jsonl, line 2"):
        replies("broken_line_2.jsonl")
