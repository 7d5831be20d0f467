"""Parses users' XML."""

from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from hvd_detect.data.files.text_files import read_bytes
from hvd_detect.data.problems import DataError
from hvd_detect.system.limits import MOST_NESTING, MOST_TAGS, MOST_TEXT_BYTES


def read_xml(file: Path, limit: int = MOST_TEXT_BYTES) -> Element:
    """Returns the root, with all tags in lower case and without namespaces.

    The parser gets the bytes, since an XML file declares its own encoding.
    """
    content = read_bytes(file, limit).lstrip(b" \t\r\n")
    if content.count(b"<") > MOST_TAGS:
        raise DataError(file, "", f"is above the limit of {MOST_TAGS:,} tags. Export it in parts.")
    try:
        root = ElementTree.fromstring(content)
    except DefusedXmlException as error:
        raise DataError(file, "", "declares XML entities. Remove its <!DOCTYPE>.") from error
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        text = f"cannot be read as XML: {error}. Mend it there, and save it as UTF-8."
        raise DataError(file, "", text) from error
    level = [root]
    for _ in range(MOST_NESTING):
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        level = [child for element in level for child in element]
    if level:
        raise DataError(file, "", f"is nested beyond the limit of {MOST_NESTING} levels.")
    return root
