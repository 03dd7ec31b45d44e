"""A real S3 server on loopback: MinIO, which `make test` installs from conda-forge."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path

import pytest

from ringspan.files import storage

KEY, SECRET = "made-up-key", "made-up-secret"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_minio():
    found = shutil.which("minio", path=f"{Path(sys.prefix, 'minio/bin')}{os.pathsep}{os.environ['PATH']}")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `minio` on the PATH, or micromamba to install it")
    return found


class Server:
    def __init__(self, folder):
        self._minio, self._folder, self._process = find_minio(), folder, None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"

    @property
    def environment(self):
        """For a client. With these it asks no other host, and fails quickly."""
        return {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def start(self):
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        environment = quiet | {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self._folder)}
        command = [self._minio, "server", "--quiet", "--address", self.address, str(self._folder / "data")]
        self._process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        while not self._is_ready():
            assert self._process.poll() is None, "the S3 server has not started"
            time.sleep(0.05)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def new_bucket(self, cache):
        """Its URL. This process must have called `connect`."""
        connect(self.environment, cache)
        bucket = storage.locate(f"s3://test-{uuid.uuid4().hex[:8]}")
        bucket.fs.mkdir(bucket.path)
        return str(bucket).rstrip("/")

    def _is_ready(self):
        try:
            return DIRECT.open(f"http://{self.address}/minio/health/cluster", timeout=5).status == 200
        except OSError:
            return False


def connect(environment, cache):
    """Point this process at a server, as a new machine whose only disk is `cache`."""
    import s3fs

    os.environ.update(environment, RINGSPAN_CACHE=str(cache))
    s3fs.S3FileSystem.clear_instance_cache()
