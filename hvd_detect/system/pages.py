"""Renders the HTML pages that commands write. Each is one file, with its pictures inside."""

import base64
import io
from functools import partial
from typing import TYPE_CHECKING, Any

import jinja2

from hvd_detect.system.output_files import MARK
from hvd_detect.system.private_paths import without_folders

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def fill_template(template: str, shown_path: str | None = None, **values: Any) -> str:
    """Fills a template, which is named by its path in the package.

    Its filter `without_folders` hides private folders, except for those in `shown_path`.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("hvd_detect", ""), autoescape=True, trim_blocks=True
    )
    templates.filters["without_folders"] = partial(without_folders, keeping=shown_path)
    return templates.get_template(template).render(values, mark=MARK)


def png_in_base64(figure: "Figure") -> str:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    return base64.b64encode(content.getvalue()).decode()
