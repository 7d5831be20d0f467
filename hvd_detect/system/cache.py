"""Where things that can be made again are kept."""

from pathlib import Path

import platformdirs


def cache_folder(*parts: str) -> Path:
    """A folder under the user's cache, which XDG_CACHE_HOME moves."""
    folder = platformdirs.user_cache_path("hvd_detect").joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
