"""Tells two checkouts apart, which differ in code though not in version number."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def code_fingerprint(subpackage: str = "") -> str:
    files = sorted((Path(__file__).parents[1] / subpackage).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
