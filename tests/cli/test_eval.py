"""`ringspan eval`: its figures are those of the plain model in one process."""

import re
import weakref
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from ringspan.cli.arguments import evaluate
from ringspan.cli.evaluate import models
from ringspan.cli.evaluate.job import prepare
from ringspan.cli.evaluate.needles import NeedleMaker
from ringspan.training import Documents
from tests.cli import eval_common
from tests.cli.eval_common import DOCUMENTS, ONE_NEEDLE, report_in, run_command, save_model, sentencepiece
from tests.support.breadth import slow
from tests.support.files import free_port, run_python, save_tiny_model

model, data = eval_common.model, eval_common.data  # fixtures

TEMPLATE = (
    "{{ bos_token }}{{ date_string }}{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}</s>{% endfor %}"
)
LAUNCHERS = {
    "none": "",
    "torchrun": "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
    "accelerate": "-m accelerate.commands.launch --config_file configs/torch.yaml --main_process_port {port}",
}


def job_of(*arguments):
    return prepare(evaluate(list(map(str, arguments))), "cpu")


@torch.no_grad()
def assert_as_in_one_process(result, needles, longest, documents=None):
    def plain():  # a fresh one for each row, because dynamic RoPE remembers the rows before
        return AutoModelForCausalLM.from_pretrained(result["name"], attn_implementation="eager")

    tokenizer, losses = AutoTokenizer.from_pretrained(result["name"]), []
    for tokens in [tokenizer(text).input_ids for text in DOCUMENTS] if documents is None else documents:
        ids = torch.tensor(tokens[:longest])
        losses.append(dict(enumerate(cross_entropy(plain()(ids[None]).logits[0, :-1], ids[1:], reduction="none"), 1)))
    assert sum(bucket["tokens"] for bucket in result["loss_by_position"]) == sum(map(len, losses))
    for bucket in result["loss_by_position"]:
        inside = [[loss for at, loss in each.items() if bucket["start"] <= at < bucket["stop"]] for each in losses]
        assert (bucket["tokens"], bucket["documents"]) == (sum(map(len, inside)), sum(map(bool, inside)))
        if bucket["tokens"]:
            assert bucket["loss"] == pytest.approx(float(sum(map(sum, inside))) / bucket["tokens"], rel=1e-5)

    trials = {trial["code"]: (cell, trial) for cell in result["needles"] for trial in cell["trials"]}
    assert len(trials) == len(needles)
    for needle in needles:
        (cell, trial), count = trials[needle.code], len(needle.answer)
        settings = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True}
        prompt, answer = needle.prompt()[None], torch.tensor(needle.answer)
        written = plain().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **settings)
        logits = plain()(torch.cat([prompt[0], answer[:-1]])[None]).logits[0, -count:]
        assert (cell["length"], cell["depth"]) == (prompt.shape[1], needle.depth)
        assert trial["found"] == written.sequences[0, -count:].equal(answer)
        assert trial["logprob"] == pytest.approx(-float(cross_entropy(logits, answer, reduction="sum")), rel=1e-5)


@pytest.mark.parametrize(("world", "cp"), [(2, 2), slow(4, 2), slow(1, 1), slow(2, 1), slow(3, 3)])
def test_the_figures_are_the_plain_models(ranks, model, data, tmp_path, world, cp):
    """Seven rows, so that the second of two replicas has none at the end, and a document runs beside a needle."""
    arguments = model, "--data", data, "--lengths", 300, "--depths", 0, 40, 100, "--needles", 1, "--output", tmp_path
    (code, table, progress), *others = ranks(world, run_command, *arguments, "--cp", cp)
    assert code == 0, progress
    assert others == [(0, "", "")] * (world - 1)
    report = report_in(tmp_path)
    assert (report["complete"], report["cp"], report["dp"]) == (True, cp, world // cp)
    assert_as_in_one_process(report["models"][0], job_of(*arguments).subjects[0].needles, 300)
    assert "[A 7/7]" in progress and "ringspan[plot]" in progress
    assert (tmp_path / "eval.txt").read_text() in table and "rests on 4 documents" in table
    lines = {line.split()[0]: line for line in table.splitlines() if line.strip()}
    assert "past" not in lines["256"] and "past the trained context" in lines["280"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"max_position_embeddings": 200, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        ("gemma2", {"sliding_window": 40, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
        ("gpt2", {}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_other_families(ranks, data, tmp_path, kind, changes):
    arguments = save_model(tmp_path, kind, **changes), "--data", data, *ONE_NEEDLE, "--lengths", 230, 300
    for code, _, errors in ranks(4, run_command, *arguments, "--cp", 2, "--output", tmp_path):
        assert code == 0, errors
    assert_as_in_one_process(report_in(tmp_path)["models"][0], job_of(*arguments).subjects[0].needles, 300)


def save_model_that_writes(folder, needle, answer):
    """Each token of `answer` follows from the one before it, whatever the haystack holds."""
    writer = AutoModelForCausalLM.from_pretrained(save_tiny_model(folder))
    with torch.no_grad():
        for axis, (token, following) in enumerate(zip([needle.question[-1], *answer], answer, strict=False)):
            writer.model.embed_tokens.weight[token, axis] = writer.lm_head.weight[following, axis] = 1
    writer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("wrong", [-1, slow(0)])
def test_a_needle_is_found_only_if_greedy_decoding_writes_all_of_it(ranks, model, tmp_path, wrong):
    seed = 15
    (needle,) = job_of(model, *ONE_NEEDLE, "--seed", seed).subjects[0].needles
    assert len(set(needle.code)) == 6, "choose a seed whose code repeats no digit"
    near_miss = list(needle.answer)
    near_miss[wrong] = needle.opening[0]
    right = save_model_that_writes(tmp_path / "right", needle, needle.answer)
    nearly = save_model_that_writes(tmp_path / "nearly", needle, near_miss)
    (_, table, _), _ = ranks(2, run_command, right, nearly, *ONE_NEEDLE, "--seed", seed, "--output", tmp_path)
    results = report_in(tmp_path)["models"]
    assert [result["needles"][0]["found"] for result in results] == [1, 0]
    assert re.findall(r"([AB]) +(\d/\d)", table) == [("A", "1/1"), ("B", "0/1")] and "tokenizers differ" not in table
    for result in results:
        assert_as_in_one_process(result, [needle], 256, documents=[])


@pytest.mark.parametrize("template", [None, TEMPLATE], ids=["plain", "chat"])
def test_prompts_are_exact_and_read_as_text(template):
    tokenizer = sentencepiece(template)
    documents = [torch.tensor(tokenizer(text).input_ids, dtype=torch.int32) for text in DOCUMENTS]
    maker = NeedleMaker(tokenizer, documents, seed=0, chat=bool(template))
    for length, depth in (211, 0), (1000, 30), (3001, 100):
        needle = maker.make(length, depth, 0)
        prompt = needle.prompt().tolist()
        text = tokenizer.decode(prompt + needle.answer)
        assert len(prompt) == length
        assert prompt[needle.position :][: len(needle.sentence)] == needle.sentence
        assert needle.position / length == pytest.approx(depth / 100, abs=100 / length)
        assert text.count(f' is "{needle.code}') == 2 and text.endswith(needle.code)
        assert (prompt[0], prompt.count(1), prompt.count(2)) == (1, 1, int(bool(template)))
        assert ("2024[user]" in text and "[assistant]" in text) == bool(template)
        # The answer has the tokens that the tokenizer would give it, though its first takes in the quotation mark.
        assert tokenizer.decode(needle.answer) == f'"{needle.code}'
        assert tokenizer(text).input_ids[-len(needle.answer) - 1 : -1] == needle.answer


def test_a_needle_depends_only_on_the_seed_and_its_place(model):
    def last_prompt(*arguments):
        return job_of(model, "--needles", 1, "--depths", 50, *arguments).subjects[0].needles[-1].prompt()

    assert last_prompt("--lengths", 900).equal(last_prompt("--lengths", 300, 900, "--depths", 0, 50))
    assert not last_prompt("--lengths", 900).equal(last_prompt("--lengths", 900, "--seed", 1))


def test_a_needle_splits_no_sentence_and_no_character(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    for text, ending in ("It rains. " * 50, "It rains."), ("天地玄黄" * 50, tuple("天地玄黄")):
        maker = NeedleMaker(tokenizer, [torch.tensor(tokenizer(text).input_ids, dtype=torch.int32)], 0, chat=False)
        for needle in (maker.make(500, 50, number) for number in range(3)):
            assert tokenizer.decode(needle.prompt()[: needle.position]).rstrip().endswith(ending)


@pytest.mark.slow
def test_two_tokenizers_side_by_side(ranks, model, data, tmp_path):
    other = save_model(tmp_path / "_$\\frac$\x1b[2J", tokenizer=sentencepiece(TEMPLATE))
    arguments = model, other, "--data", data, *ONE_NEEDLE, "--output", tmp_path
    (code, table, errors), _ = ranks(2, run_command, *arguments)
    assert code == 0, errors
    assert "tokenizers differ" in table and "Only one model is asked through a chat template" in table
    assert "_$\\frac$\\x1b[2J" in table
    report = report_in(tmp_path)
    assert len({result["needles"][0]["trials"][0]["code"] for result in report["models"]}) == 1
    assert_as_in_one_process(report["models"][1], job_of(*arguments).subjects[1].needles, 256)

    from ringspan.cli.evaluate.plot import draw

    draw(report, tmp_path / "eval.png")  # as mathematics, the name would not parse
    assert (tmp_path / "eval.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_longest_documents_of_a_token_folder(ranks, model, tmp_path):
    documents = [list(range(3, 3 + size)) for size in (9, 70, 1, 40, 12, 13, 14, 5)]
    Documents.write(tmp_path / "tokens", documents)
    arguments = "--data", tmp_path / "tokens", "--documents", 5, "--lengths", 128, "--needles", 0
    (_, table, _), _ = ranks(2, run_command, model, *arguments, "--output", tmp_path)
    assert_as_in_one_process(report_in(tmp_path)["models"][0], [], 128, [each for each in documents if len(each) > 9])
    assert "longest document has 70 tokens" in table and "Fewer than 5 documents go past position 16" in table


def test_a_folder_of_texts_gives_the_documents_of_one_file(model, data, tmp_path):
    files = {"a.txt": DOCUMENTS[0], "more/b.MD": DOCUMENTS[1], "._a.txt": "\0", "cover.png": "\0"}
    files |= {"c.txt": DOCUMENTS[2], "d.txt": DOCUMENTS[3]}
    (tmp_path / "more").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    found, expected = (job_of(model, "--needles", 0, "--data", each).subjects[0].documents for each in (tmp_path, data))
    assert [ids.tolist() for ids in found] == [ids.tolist() for ids in expected]


def test_defaults_leave_room_for_the_answer_in_learned_positions(model, tmp_path):
    assert job_of(model, "--needles", 1).lengths == [280]
    assert job_of(save_model(tmp_path, "gpt2"), "--needles", 1).lengths == [256, 504]


def test_values_that_are_not_finite_give_valid_json(ranks, model, data, tmp_path):
    broken = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path))
    broken.lm_head.weight.data.fill_(torch.nan)
    broken.save_pretrained(tmp_path)
    (code, table, _), _ = ranks(2, run_command, tmp_path, "--data", data, *ONE_NEEDLE, "--output", tmp_path)
    (result,) = report_in(tmp_path)["models"]
    assert code == 0 and "values that are not finite" in table
    assert [result["loss_by_position"][0]["loss"], result["needles"][0]["logprob"]] == [None, None]


def watch_memory(*arguments):
    """How many earlier models were alive at each load, and the most tokens that the head was given at once."""
    load, loaded, alive, tokens = models.ModelSource.load, [], [], []

    def watched_load(source, mesh):
        alive.append(sum(each() is not None for each in loaded))
        model = load(source, mesh)
        loaded.append(weakref.ref(model.model.layers[0]))
        return model

    def watched_linear(x, weight, bias=None):
        if len(weight) == 257:
            tokens.append(x.shape[-2])
        return linear(x, weight, bias)

    linear = torch.nn.functional.linear
    with patch.object(models.ModelSource, "load", watched_load), patch("torch.nn.functional.linear", watched_linear):
        assert run_command(*arguments)[0] == 0
    return alive, max(tokens)


@pytest.mark.slow
def test_a_rank_holds_one_model_and_only_the_answers_logits(ranks, model, tmp_path):
    for alive, tokens in ranks(2, watch_memory, model, model, *ONE_NEEDLE, "--output", tmp_path):
        assert alive == [0, 0, 0] and tokens <= 16


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_command_in_fresh_processes(model, data, tmp_path, launcher):
    start = LAUNCHERS[launcher].format(port=free_port()).split()
    arguments = model, "--data", data, *ONE_NEEDLE, "--output", tmp_path
    code, printed = run_python(*start, "-m", "ringspan", "eval", *arguments)
    assert (code, printed.count("Loss by position")) == (0, 1), printed
    report = report_in(tmp_path)
    assert report["cp"] == 2 and (tmp_path / "eval.png").exists()
    assert_as_in_one_process(report["models"][0], job_of(*arguments).subjects[0].needles, 256)
