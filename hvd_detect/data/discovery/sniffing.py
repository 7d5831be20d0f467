"""Tells label files from the other files that lie in a dataset's folder, by a look at each."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, folded, image_stem, suffix_of
from hvd_detect.data.discovery.record_sets import is_record
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.files.text_files import LFS_POINTER, PEEK_BYTES, first_words, start_of
from hvd_detect.data.formats import makesense

# Files of the official COCO download that hold no boxes.
OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
_SIGNS = {".json": r'"annotations"', ".csv": r"x.?min", ".tsv": r"x.?min"}
_SIGNS |= dict.fromkeys((".yaml", ".yml"), r"names\s*:")
_TEXTS = {".txt", ".xml", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".mat", ".odgt"}
_BOX_WORDS = re.compile(
    r'x.?min|\bb(ounding|nd)?.?box|"(annotations|shapes|regions|coordinates|polygons?|box2d)"|<box '
    r"|rectanglelabels|\bx_?1\b.{1,9}\by_?1\b|\bx\b.{1,9}\by\b.{1,9}\bw(idth)?\b",
    re.I,
)
_BOX_NAMES = re.compile(r"annot|detections|bbo?x|boxes|(\b|_)gt(\b|_)", re.I)
_PROSE = ("readme", "license", "licence", "notice", "requirements")
_LOOKS = 20  # in a folder, for each suffix


def has_sign(file: Path) -> bool:
    """Whether it is what a COCO file, a table or a data.yaml would be."""
    start, suffix = start_of(file), file.suffix.lower()
    sign = _SIGNS[suffix]
    if suffix == ".json" and file.is_file() and file.stat().st_size >= PEEK_BYTES:
        sign = r'"(annotations|images|categories)"'
    # CreateML's list has "annotations" too.
    if suffix == ".json" and start.lstrip().startswith("["):
        return False
    is_table = suffix in (".csv", ".tsv")
    return bool(re.search(sign, start, re.I)) or (is_table and makesense.recognises(file))


def label_files_in(tree: Tree, is_known: Callable[[str], bool] = lambda _: False) -> Iterator[Path]:
    """The files that look like labels for boxes, in any format, but for those that are known."""
    stems: set[str] | None = None
    for folder, names in tree.names.items():
        verdicts: dict[tuple[str, bool], list[bool]] = {}
        for name in names:
            if (suffix := suffix_of(name)) in IMAGE_SUFFIXES or is_known(f"{folder}/{name}"):
                continue
            if is_record(name):
                yield folder / name
            elif suffix in _TEXTS and not name.lower().startswith((*OTHER_TASKS, *_PROSE)):
                if stems is None:
                    stems = {folded(image.stem) for image in tree.files(IMAGE_SUFFIXES)}
                has_image = folded(image_stem(file := folder / name)) in stems
                earlier = verdicts.setdefault((suffix, has_image), [])
                if len(earlier) < _LOOKS:
                    earlier.append(_holds_boxes(file, has_image))
                    yield from [file] * earlier[-1]
                elif any(earlier):
                    yield file


def _holds_boxes(file: Path, has_image: bool) -> bool:
    start = start_of(file)[: 2**16]
    if _BOX_WORDS.search(start) or start.startswith(LFS_POINTER):
        return True
    if not start.strip():
        # As a failed export leaves it.
        return bool(_BOX_NAMES.search(file.stem)) and not has_image
    has_numbers = re.search(r"(\d[\d.]{0,30}[\s,;]{1,4}-?){3}\d", start) or file.suffix == ".mat"
    if "".join(first_words(start)[:1]).endswith(":"):
        return False  # such as KITTI's calibration
    is_yolo = re.match(r"\s*\d+( +[01]?\.\d+){4}", start)
    return bool(is_yolo or (has_numbers and (has_image or _BOX_NAMES.search(file.stem))))
