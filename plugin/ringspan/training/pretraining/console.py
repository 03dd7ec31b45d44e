"""What a run tells its user."""

from ringspan.comm.failures import rank_and_world
from ringspan.training.monitoring.trackers import print_line


def say(text: str) -> None:
    """Print on rank 0."""
    if rank_and_world()[0] == 0:
        print_line(text)
