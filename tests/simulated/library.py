"""Compiling native/ against the installed torch, once for each version of either, and loading it."""

import ctypes
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
BUILDS = Path(__file__).parents[2] / "build" / "simulated"

native = None  # the loaded library


class Unavailable(Exception):
    """This machine cannot have the simulated device."""


def build():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if any(torch.glob("lib/*torch_cuda*")):
        raise Unavailable("it needs torch's CPU build, and this one has a CUDA backend of its own")
    inputs = [str(torch), importlib.metadata.version("torch"), *map(Path.read_text, sorted(SOURCES.iterdir()))]
    target = BUILDS / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    BUILDS.mkdir(parents=True, exist_ok=True)
    with open(BUILDS / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # ranks start side by side
        if not target.exists():
            _compile(torch, unfinished := target.with_suffix(".part"))
            unfinished.rename(target)
    return target


def _compile(torch, target):
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler):
        raise Unavailable(f"it needs a C++20 compiler, and there is no `{compiler}`; install g++, or set CXX")
    flags = "-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include"
    links = f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu"
    subprocess.run([compiler, *flags, SOURCES / "library.cpp", "-o", target, *links], check=True)


def load():
    global native
    native = ctypes.CDLL(build())
    native.allocated_bytes.restype = native.peak_allocated_bytes.restype = ctypes.c_int64
    native.record_stream_of.restype = None
    native.add_default_generator.argtypes = (ctypes.c_void_p,)
    native.record_stream_of.argtypes = native.resize_storage.argtypes = ctypes.c_void_p, ctypes.c_int64
