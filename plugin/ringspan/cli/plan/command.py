"""`ringspan plan`: the fastest mesh and options that fit a job, from a model's config alone."""

import argparse
import glob
import json
import sys
from dataclasses import replace
from pathlib import Path

from transformers import AutoConfig

from ringspan.cli.launcher import FAILED, REFUSED, quiet_transformers
from ringspan.cli.plan.configs import FILE_NAMES, Kind, Names
from ringspan.cli.plan.corpus import corpus_lengths, typical_row
from ringspan.cli.plan.job import check_outputs, hardware_of, kind_of, training_of
from ringspan.cli.plan.lengths import (
    MOST_DOCUMENTS,
    format_length,
    names_a_corpus,
    pack_row,
    parse_length,
    read_lengths,
)
from ringspan.cli.plan.report import make_report
from ringspan.cli.plan.text import as_text
from ringspan.cli.plan.unpacked import unpacked_report
from ringspan.errors import UnsupportedError
from ringspan.planner.job import Job
from ringspan.planner.read_shape import is_causal_lm, read_shape
from ringspan.planner.search import MOST_TOKENS, Search
from ringspan.planner.shape import Shape
from ringspan.planner.trial import try_on_a_ring
from ringspan.planner.work import masks_of

FITS, DOES_NOT_FIT = 0, 1  # exit codes, beside FAILED and REFUSED


def main(args: argparse.Namespace) -> int:
    quiet_transformers()
    try:
        training, hardware, kind = training_of(args), hardware_of(args), kind_of(args)
        check_outputs(args)
        lengths, docs = _lengths_and_row(args)
        search = Search(Job(_shape(args.model, kind, max(docs)), hardware, training), args.gpus, args.cp)
        if not any(search.meshes()):
            raise ValueError(
                f"No mesh of {args.gpus} GPUs splits {args.rows} sequences evenly. Change --rows, --gpus or --cp."
            )
    except UnsupportedError as refusal:
        answer = {"model": args.model, "fits": False, "refused": str(refusal)}
        print(json.dumps(answer, indent=2) if args.json else f"ringspan refuses {args.model}. {refusal}")
        return REFUSED
    except (ValueError, OSError) as error:
        print(f"ringspan plan: {error}", file=sys.stderr)
        return FAILED

    names = _names(args)
    report, config = make_report(search, docs, kind, names), ""
    compares = lengths and kind != "pretrain"  # which always packs
    report["unpacked"] = unpacked_report(search, lengths, args.batch_size, names.script) if compares else None
    if report["configs"]:
        config = report["configs"][kind]
        config = config if isinstance(config, str) else json.dumps(config, indent=2) + "\n"
    print(json.dumps(report, indent=2) if args.json else as_text(report, config, names.config_file, bool(args.output)))
    try:
        if args.output and config:
            args.output.write_text(config, encoding="utf-8")
        elif args.output:
            print(f"ringspan plan: there is no config to write to {args.output}.", file=sys.stderr)
        if args.plot:
            from ringspan.cli.plan.plot import draw

            mask, _ = max(masks_of(search.job.shape, docs), key=lambda kind: int((kind[0].stop - kind[0].start).sum()))
            draw(report, docs, mask, args.plot)
    except OSError as error:
        print(f"ringspan plan: {error}", file=sys.stderr)
        return FAILED
    return FITS if report["fits"] else DOES_NOT_FIT


def _lengths_and_row(args: argparse.Namespace) -> tuple[list[int], list[int]]:
    """The lengths of --docs, cut to --seq-len, and those in one packed row."""
    if (length := parse_length(args.seq_len)) > MOST_TOKENS:
        raise ValueError(f"--seq-len {args.seq_len} is past the planner's limit. Ask for {format_length(MOST_TOKENS)}.")
    if corpus := _corpus(args):
        lengths = corpus_lengths(corpus, args.model, args.field, args.format)
        row = typical_row(lengths, length, MOST_DOCUMENTS)
    else:
        lengths = read_lengths(args.docs or [])
        row = pack_row(lengths or [length], length)
    return [min(each, length) for each in lengths if each], row


def _corpus(args: argparse.Namespace) -> str | None:
    corpora = [word for word in args.docs or () if args.format != "auto" or names_a_corpus(word)]
    if corpora and len(args.docs) > 1:
        raise ValueError(f"Give --docs one corpus alone, such as {corpora[0]}, a folder or a pattern in quotes.")
    return corpora[0] if corpora else None


def _shape(model: str, kind: Kind, longest_document: int) -> Shape:
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        doubts = try_on_a_ring(config)  # first, because the shape of a refused model may not be readable
        shape = read_shape(config, 1 if kind == "pretrain" else longest_document)  # from scratch, a table can grow
    except UnsupportedError:
        raise
    except Exception as error:  # a config is checked by its own class, which may raise anything
        cause = " ".join(str(error).split("\n")[:2])[:300]
        raise ValueError(
            f"Cannot plan for {model}. Give the hub name, folder or config.json of a language model. {cause}"
        ) from error
    if kind == "pretrain" and not is_causal_lm(config):
        raise ValueError(f"`ringspan pretrain` trains only causal language models, and {config.model_type} is not one.")
    return replace(shape, caveats=shape.caveats + doubts)


def _absolute(name: str) -> str:
    """The absolute path of what is on this disk. A URL or a name on the Hub stays as it is."""
    return str(Path(name).absolute()) if Path(name).exists() or glob.glob(name, recursive=True) else name


def _names(args: argparse.Namespace) -> Names:
    kind = kind_of(args)
    model, data = args.model, _corpus(args) or "corpus.jsonl"
    if kind == "pretrain":  # the config may be written to, and used from, any folder
        model, data = map(_absolute, (str(Path(model).parent) if Path(model).is_file() else model, data))
    return Names(
        model=model,
        config_file=str(args.output or FILE_NAMES[kind]),
        script=args.script or ("" if kind == "pretrain" else "train.py"),
        data=data,
        text_field=args.field,
        data_format=args.format,
    )
