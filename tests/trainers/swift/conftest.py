import os
import tempfile

_cache = tempfile.TemporaryDirectory()  # ms-swift reads these when it is imported
os.environ.update(MODELSCOPE_CACHE=_cache.name, HF_DATASETS_CACHE=_cache.name, USE_HF="1", LOG_LEVEL="WARNING")
