"""Fuzzing with atheris, which is not among the dev dependencies and does not run in CI.

    pip install atheris
    python -m tests.fuzz TARGET [CORPUS | CRASH_FILE] [-max_total_time=120 ...]

`tests/unit/wire/test_fuzz_targets.py` runs each target on its seeds, so that none of them rots.
"""
