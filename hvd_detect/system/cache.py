"""The user's cache, which holds what can be made again: downloads, indexes and builds."""

from pathlib import Path

import platformdirs


def cache_folder(*parts: str) -> Path:
    """Returns a folder in the cache, and makes it if need be. XDG_CACHE_HOME moves the cache."""
    folder = platformdirs.user_cache_path("hvd_detect").joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
