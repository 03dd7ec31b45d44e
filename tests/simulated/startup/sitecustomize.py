"""Python runs this at its start when `python -m tests.simulated` has put the folder on PYTHONPATH."""

from tests import simulated

simulated.start()
