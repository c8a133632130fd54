"""`gpuplug doctor`: checks the path from driver to container, step by step. It changes nothing.

To add a check:

1. Write a function that takes `NodeFacts` (`facts.py`) and yields findings: `ok`, `unchecked`, `warning` or `failure`
   (`finding.py`). `dra.py` is a short example.
2. List it in `STEPS` in `checks.py`, or call it from the check of an existing step.
3. Add the code of each new warning or failure to the table under "Findings" in `docs/guides/troubleshooting.md`, and
   expect it in a test in `tests/doctor`. A test fails until both are done.

What cannot be read is `unchecked`, never `ok`. A check may just raise GpuplugError or OSError to report that.
"""
