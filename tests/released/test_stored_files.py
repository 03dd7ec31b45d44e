"""Files that version 0.1.0 wrote still open whole. write_samples.py says what is in them."""

import random
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import ringspan
from ringspan.training import Checkpoints, Documents, PackedStream, tokenize
from tests.released.write_samples import DOCUMENTS, SEED, STEPS, optimizer_and_schedule, small_model, train

SAMPLES = Path(__file__).parent / "samples"
NEXT_ROWS = [[2**31 - 1, 70_000, 5, 6], [7, 8, 9, 8], [9, 0, 1, 2]]  # what the run that saved went on to read


def test_a_token_folder(tmp_path):
    for documents in Documents.open(SAMPLES / "tokens"), tokenize(SAMPLES / "tokens", None, tmp_path):
        assert documents.edges.tolist() == [0, 3, 4, 9, 11]
        tokens = documents.read([(0, documents.tokens)])
        assert [ids.tolist() for ids in tokens.split([3, 1, 5, 2])] == DOCUMENTS


def blank_model():
    model = small_model()
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    return model


def trained_again():
    """What the checkpoint should hold, from plain torch."""
    model = small_model()
    optimizer, schedule = optimizer_and_schedule(model)
    train(model, optimizer, schedule)
    return model, optimizer, schedule


def test_a_checkpoints_weights_load_in_one_process():
    model = blank_model()
    assert Checkpoints(SAMPLES / "checkpoints", model).load() == STEPS
    torch.testing.assert_close(model.state_dict(), trained_again()[0].state_dict())


def check_resuming():
    mesh = ringspan.init_mesh(cp=2)
    model = fully_shard(blank_model(), mesh=mesh["cp"])
    optimizer, schedule = optimizer_and_schedule(model)
    stream = PackedStream(Documents.open(SAMPLES / "tokens"), mesh, rows=1, length=4, seed=SEED)
    assert Checkpoints(SAMPLES / "checkpoints", model, optimizer, schedule=schedule, data=stream).load() == STEPS

    seed = SEED + dist.get_rank()
    assert random.random() == random.Random(seed).random()
    assert torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(seed)))
    assert [next(stream)["input_ids"][0].tolist() for _ in NEXT_ROWS] == NEXT_ROWS

    plain, plain_optimizer, _ = trained_again()
    assert (schedule.last_epoch, optimizer.param_groups[0]["lr"]) == (STEPS, 0.25 * 0.5**STEPS)
    for weight, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(weight.full_tensor(), expected)
        assert optimizer.state[weight]["step"] == STEPS
        for moment in "exp_avg", "exp_avg_sq":
            stored = optimizer.state[weight][moment].full_tensor()
            torch.testing.assert_close(stored, plain_optimizer.state[expected][moment])


def test_a_run_resumes_from_a_checkpoint(ranks):
    ranks(2, check_resuming)
