import os

import pytest

from hvd_detect.weights.downloads import UnavailableError


def or_skip(download, needed_in_ci=True):
    """What `download` returns. Where the weights cannot be had, the test is skipped."""
    try:
        return download()
    except UnavailableError as error:
        if needed_in_ci and os.environ.get("CI"):
            raise
        pytest.skip(str(error).partition("\n")[0])
