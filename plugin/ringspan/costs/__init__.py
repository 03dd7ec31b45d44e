"""FLOP counts and hardware rates, for the meter, the planner and choices that depend on speed."""
