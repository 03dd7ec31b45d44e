"""A warning may mean slower, but never a result that differs from one process's."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Those that are no PerformanceWarning, and what each is about. If ringspan's result would differ, raise instead.
OTHERS = [
    ("model/documents.py", "documents see each other, as in the plain model"),
    ("model/mixers.py", "a state crosses documents, as in the plain model"),
    ("integrations/ring.py", "options have no effect without a ring"),
    ("parallel/loading.py", "a generation config that transformers cannot save"),
    ("training/corpora/encoding.py", "chats without a target"),
    ("training/tokens/stream.py", "an old checkpoint's packing"),
    ("training/monitoring/trackers.py", "a log that cannot be written"),
    ("training/monitoring/log_upload.py", "logs that cannot be uploaded"),
]


def other_warnings():
    for package in ROOT / "plugin/ringspan", ROOT / "patches/ringspan_patches":
        for file in package.rglob("*.py"):
            source = file.read_text()
            for node in ast.walk(ast.parse(source if "warn" in source else "")):
                if isinstance(node, ast.Call) and ast.unparse(node.func) in ("warnings.warn", "warn"):
                    category = [*node.args[1:2], *(each.value for each in node.keywords if each.arg == "category")]
                    if list(map(ast.unparse, category)) != ["PerformanceWarning"]:
                        yield file.relative_to(package).as_posix()


def test_each_warning_is_about_performance_or_is_listed():
    assert Counter(other_warnings()) == Counter(file for file, _ in OTHERS)
