"""GRPO on long prompts, with TRL's stock trainer. Only the first call and the config file know of the ring.

accelerate launch --config_file configs/fsdp2.yaml examples/grpo.py MODEL --output_dir outputs/grpo

Each prompt is a made-up register of rooms, and asks for one room's code. The other arguments are GRPOConfig's.
"""

import random
import re

from datasets import Dataset
from transformers import HfArgumentParser

import ringspan
from ringspan.training import StopOnDivergence

try:
    from trl import GRPOConfig, GRPOTrainer
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}. This example needs: pip install "ringspan[trl]"') from None

ringspan.enable()


def make_task(seed: int, rooms: int) -> dict[str, str]:
    chance = random.Random(seed)
    codes = [str(chance.randrange(1000, 10000)) for _ in range(rooms)]
    register = "".join(f"The code of room {room} is {code}.\n" for room, code in enumerate(codes))
    asked = chance.randrange(rooms)
    return {"prompt": f"{register}\nTo repeat: the code of room {asked} is", "code": codes[asked]}


def right_digits(completions: list[str], code: list[str], **_: object) -> list[float]:
    """Partial credit gives a weak model something to learn from: a little for each digit, and more for a right one."""
    rewards = []
    for completion, wanted in zip(completions, code, strict=True):
        pairs = zip(re.findall(r"\d", completion), wanted, strict=False)
        rewards.append(sum(1.0 if digit == right else 0.1 for digit, right in pairs) / len(wanted))
    return rewards


parser = HfArgumentParser(GRPOConfig, description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--rooms", type=int, default=128, help="lines in each prompt, of about 15 tokens each")
parser.add_argument("--tasks", type=int, default=64, help="the number of prompts")
# A micro-batch is one prompt's completions, so the ring computes that prompt once.
parser.set_defaults(num_generations=8, per_device_train_batch_size=8, max_completion_length=8)
args, task = parser.parse_args_into_dataclasses()

tasks = Dataset.from_list([make_task(seed, task.rooms) for seed in range(task.tasks)])
trainer = GRPOTrainer(task.model, right_digits, args, tasks)
trainer.add_callback(StopOnDivergence())
trainer.train()
trainer.save_model()
