"""Logs whose folder is a URL. Trackers append to local files, so a thread uploads those that have changed."""

import tempfile
import threading
import warnings
from contextlib import suppress
from pathlib import Path

from ringspan.files import storage

WANDB_RUN_ID = "wandb-run-id"  # the one file that a resumed run reads
_PERIOD, _PATIENCE_AT_THE_END = 10.0, 60.0  # seconds


class LogUpload:
    """Uploads the `folder` that the trackers write to. To `Progress` it is one more tracker."""

    def __init__(self, url: Path) -> None:
        storage.make_folder(cache := storage.cache_of(url))
        self._url, self.folder = url, Path(tempfile.mkdtemp(dir=cache))
        with suppress(FileNotFoundError):
            (self.folder / WANDB_RUN_ID).write_bytes(storage.read(url / WANDB_RUN_ID))
        self._uploaded: dict[Path, int] = {}  # each file's size then
        self._closing, self._is_complete = threading.Event(), False
        self._thread = threading.Thread(target=self._serve, name="ringspan log upload", daemon=True)
        self._thread.start()

    def log(self, scalars: dict[str, float], step: int) -> None:
        pass

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_PATIENCE_AT_THE_END)
        if not self._is_complete:
            warnings.warn(f"{self._url} lacks the last logs. They are in {self.folder}.", RuntimeWarning, stacklevel=1)

    def _serve(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_PERIOD)
            with suppress(OSError):  # the next round tries again
                for file in filter(Path.is_file, self.folder.iterdir()):
                    if self._uploaded.get(file) != (size := file.stat().st_size):
                        storage.upload(file, self._url / file.name)
                        self._uploaded[file] = size
                self._is_complete = is_last
