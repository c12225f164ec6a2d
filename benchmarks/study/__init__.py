"""The study behind docs/reproduction.md. `benchmarks/reproduce.py` runs it."""
