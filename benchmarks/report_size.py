"""Time `trl-c2dpo report` on made-up runs, a small one and one of 60,000 pairs, and give the size of each page.

PYTHONPATH=tests python benchmarks/report_size.py
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fake_runs import write_decisions, write_run


def main() -> None:
    rng = random.Random(0)
    text = "Words that fill a prompt or a reply to the usual length. " * 20
    for pairs, epochs, steps in ((64, 3, 24), (60_000, 10, 10_000)):
        with tempfile.TemporaryDirectory() as folder:
            ratios = [(rng.gauss(-2, 5), rng.gauss(-8, 5)) for _ in range(min(pairs, 512))]
            run = write_run(Path(folder), ratios, steps, text)
            write_decisions(run, pairs, epochs, text)
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "trl_c2dpo.cli", "report", folder], check=True, capture_output=True)
            seconds, size = time.perf_counter() - start, (run / "report.html").stat().st_size
            print(f"{pairs:,} pairs, {epochs} filter passes, {steps:,} logs: {seconds:.2f} s, {size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
