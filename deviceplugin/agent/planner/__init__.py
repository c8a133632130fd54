"""The agent's pure decisions: who should own each unit, and whether it is free. Start with `plan.py`."""
