"""`python -m tests.simulated COMMAND` runs a command, and every Python process in it has the simulated device."""

import os
import sys
from pathlib import Path

from tests.simulated import Unavailable, build

try:
    build()
except Unavailable as cause:
    sys.exit(f"There is no simulated device: {cause}.")
here = Path(__file__).parent
folders = here / "startup", here.parents[1], os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
os.execvp(sys.argv[1], sys.argv[1:])
