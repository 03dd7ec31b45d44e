"""DPO on long preference pairs, with TRL's stock trainer. Only the first call and the config file know of the ring.

accelerate launch --config_file configs/fsdp2.yaml examples/dpo.py MODEL PAIRS.jsonl --output_dir outputs/dpo

Each line of PAIRS.jsonl has a "prompt", a "chosen" and a "rejected". The other arguments are DPOConfig's.
"""

from datasets import Dataset
from transformers import HfArgumentParser

import ringspan
from ringspan.training import StopOnDivergence

try:
    from trl import DPOConfig, DPOTrainer
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}. This example needs: pip install "ringspan[trl]"') from None

ringspan.enable()

parser = HfArgumentParser(DPOConfig, description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("pairs", help="a JSON Lines file")
parser.set_defaults(max_length=None, per_device_train_batch_size=1)  # no pair is cut short
args, files = parser.parse_args_into_dataclasses()

trainer = DPOTrainer(files.model, args=args, train_dataset=Dataset.from_json(files.pairs))
trainer.add_callback(StopOnDivergence())
trainer.train()
trainer.save_model()
