"""Tells apart two checkouts that have the same version number, but different code."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def code_fingerprint(subpackage: str = "") -> str:
    """Returns a hash of the Python source of the whole package, or of one subpackage."""
    package = Path(__file__).parents[1]
    files = sorted((package / subpackage).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
