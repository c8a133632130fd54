"""The planner's phases for maintenance. `phases.py` has the overview."""
