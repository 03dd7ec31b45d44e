import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
(VERSION,) = re.findall(r'__version__ = "(.+?)"', (ROOT / "plugin/ringspan/__init__.py").read_text(encoding="utf-8"))

EXAMPLES = ["tensorboard>=2.18"]
WANDB = ["wandb>=0.32"]
DEEPSPEED = ["deepspeed>=0.20.3,<0.21"]
TRL = ["trl>=1.20,<2"]
VIDEO = ["pillow", "torchvision"]  # for transformers' processors
DIFFUSION = ["diffusers>=0.44", "peft>=0.22"]  # for examples/video_lora.py
S3 = ["s3fs>=2025.3"]
PLOT = ["matplotlib>=3.8"]
CHECKS = ["pytest>=8", "pytest-timeout", "pytest-xdist", "ruff", "mypy", "import-linter>=2.18"]
TESTED_WITH = [
    "peft>=0.22",
    "diffusers>=0.44",
    "liger-kernel>=0.8",
    "lightning>=2.6",
    "torchmetrics>=1.9",
    "ray[data,train]>=2.61",
    "sentence-transformers>=6.3",
    "pillow",
    'triton>=3.6; sys_platform == "linux"',
]
DOCS = ["mkdocs<2", "mkdocs-material", "mkdocstrings-python", "ruff"]  # `make docs` reads this line
TEST_HELPERS = ["packaging", "setuptools>=70.1"]
BENCHMARK_PEERS = ["axolotl-ringmaster==0.2.7"]  # benchmarks/training gives it a CPU kernel through a private name

setup(
    name="ringspan",
    version=VERSION,
    description="Exact context parallelism for Hugging Face models: zigzag ring attention with FSDP or ZeRO",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    package_dir={"ringspan": "plugin/ringspan", "ringspan_patches": "patches/ringspan_patches"},
    packages=find_packages("plugin") + find_packages("patches"),
    package_data={"ringspan": ["py.typed", "cli/pretrain/starter.yaml"], "ringspan_patches": ["py.typed"]},
    install_requires=[
        "torch>=2.11",
        "transformers>=5.17,<6",
        "accelerate>=1.15,<2",
        "datasets>=4.0",
        "filelock>=3.13",
        "fsspec>=2025.3",
        "huggingface-hub>=1.0",
        "numpy>=1.17",  # for Tensor.numpy(), as torch does not require it
        "psutil>=5.9",
        "pyarrow>=15",
        "pydantic>=2.7,<3",
        "pyyaml>=6",
        "safetensors>=0.4.3",
        "tokenizers>=0.22",
        "tqdm>=4.66",
        "universal-pathlib>=0.3.5,<0.4",
        "webencodings>=0.5.1",
        "wrapt>=1.16",
    ],
    extras_require={
        "examples": EXAMPLES,
        "wandb": WANDB,
        "deepspeed": DEEPSPEED,
        "trl": TRL,
        "plot": PLOT,
        "s3": S3,
        "video": VIDEO,
        "diffusion": DIFFUSION,
        "docs": DOCS,
        "dev": EXAMPLES + WANDB + DEEPSPEED + TRL + PLOT + S3 + CHECKS + TESTED_WITH + TEST_HELPERS + BENCHMARK_PEERS,
    },
    entry_points={
        "console_scripts": ["ringspan = ringspan.__main__:main"],
        "axolotl.plugins": ["ringspan = ringspan.axolotl:RingspanPlugin"],
    },
)
