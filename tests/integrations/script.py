"""A training script that has never heard of context parallelism. It takes Trainer's own arguments."""

import deepspeed
import torch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, which takes minutes


def main(argv=None):
    args, (model, data) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(argv, True)
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(model), args, train_dataset=torch.load(data))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
