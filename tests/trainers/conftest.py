"""A folder with a requirements.txt runs in an environment of its own, and only when it is named."""


def pytest_ignore_collect(collection_path):
    return (collection_path / "requirements.txt").is_file() or None
