"""`python -m benchmarks [NAME...]`. Each module with a `run(bench)` is one benchmark."""
