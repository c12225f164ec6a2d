"""The study of docs/reproduction.md: six methods on two tasks, in under two hours of two CPU cores.

python benchmarks/reproduce.py runs/study                          # the same command goes on after a stop
python benchmarks/reproduce.py benchmarks/reproduce_results.json   # the tables and the plot of recorded runs
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from study import protocol

from trl_c2dpo.system import files

VERSION = 2


@contextlib.contextmanager
def logged(root):
    with (root / "log.txt").open("a") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        yield


def prepare(root):
    with logged(root):
        from study import tasks

        return tasks.prepare_reviews(root)


def run(root, task, method, settings, seed):
    from accelerate.state import AcceleratorState
    from study import runs, tasks

    start = time.process_time()
    AcceleratorState._reset_state(reset_partial_state=True)  # the last run may have had another precision
    gc.collect()
    with logged(root):
        built = tasks.TASKS[task](root)
        if method == protocol.START:
            points = runs.starting_model(built, seed)
        else:
            points = runs.train(built, settings, seed, is_tuning=seed == protocol.TUNING_SEED)
    record = {"task": task, "method": method, "settings": settings, "seed": seed, "points": points}
    return record | {"cpu_seconds": round(time.process_time() - start)}


def study(root, workers):
    path = root / "results.json"
    results = files.read_json(path, VERSION) if path.exists() else {"runs": []}
    records = results["runs"]

    def run_all(jobs):
        done = [(one["task"], one["method"], one["settings"], one["seed"]) for one in records]
        for future in as_completed([pool.submit(run, root, *job) for job in jobs if job not in done]):
            records.append(record := future.result())
            files.write_json(path, results, VERSION)
            print("{task}, {method}, seed {seed}: {cpu_seconds} s".format(**record), flush=True)

    def tuning(task):
        methods = protocol.METHODS[task]
        return [(task, x, one, protocol.TUNING_SEED) for x in methods for one in protocol.candidates(task, x)]

    def tests(task):
        arms = {method: protocol.best_settings(records, task, method) for method in protocol.METHODS[task]}
        arms |= {protocol.START: {}, **protocol.UNTUNED}
        return [(task, method, settings, seed) for seed in protocol.SEEDS for method, settings in arms.items()]

    os.environ.update(OMP_NUM_THREADS="1", THP_MEM_ALLOC_ENABLE="1")  # a core for each worker, and fewer page faults
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        prepared = pool.submit(prepare, root)
        run_all(tuning("capitals"))
        results["reviews"] = prepared.result()
        run_all(tuning("reviews"))
        run_all(tests("reviews") + tests("capitals"))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the work goes, or a results.json to summarize")
    parser.add_argument("--workers", type=int, default=2, help="runs at once; each takes a core and 5 GB")
    parser.add_argument("--plot", type=Path, help="the picture to write (default: beside the results)")
    args = parser.parse_args()
    path = args.folder
    if not path.is_file():
        path.mkdir(parents=True, exist_ok=True)
        path = study(path.resolve(), args.workers)

    from study import summary

    results = files.read_json(path, VERSION)
    print("\n\n".join(summary.tables(results)))
    summary.plot(results, args.plot or path.with_suffix(".png"))


if __name__ == "__main__":
    main()
