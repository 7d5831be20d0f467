"""The user's cache, which holds what can be made again: downloads, indexes and builds."""

import hashlib
from functools import cache
from pathlib import Path

import platformdirs


def cache_folder(*parts: str) -> Path:
    """Returns a folder in the cache, and makes it if need be. XDG_CACHE_HOME moves the cache."""
    folder = platformdirs.user_cache_path("hvd_detect").joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def code_fingerprint(subpackage: str = "") -> str:
    """Returns a hash of the Python source of the whole package, or of one subpackage."""
    package = Path(__file__).parents[1]
    files = sorted((package / subpackage).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
