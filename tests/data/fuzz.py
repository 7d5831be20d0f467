"""Coverage-guided fuzzing of one reader: anything but a result or an InputError is a bug.

pip install atheris
python -m tests.data.fuzz csv -max_total_time=600
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris

from hvd_detect.quiet_tensorflow import tensorflow

tensorflow()
with atheris.instrument_imports(include=["hvd_detect"]):
    from hvd_detect.config.loading import make_config, read_settings
    from hvd_detect.data.formats import index_cache
    from hvd_detect.data.formats.label_map import read_label_map
    from hvd_detect.data.formats.layouts import find_splits
    from hvd_detect.data.record_files import framed
    from hvd_detect.errors import InputError
    from tests.data import formats

WORDS = [*"\",;\t{}[]<>:'#&*", "nan", "1e999", "-1", "null", "1,234", "\\\\", "9" * 30, "../"]
WORDS += ['"segmentation":[[1,2,30,4,5,60]],', '"segmentation":{"size":[120,160],"counts":"0"},']


def prepare(target, folder):
    """The file to vary, its first content, what to make of a variation, and how to read it."""

    def read_all():
        for source in find_splits(str(folder)).values():
            for example in source.read().examples:
                assert ((example.boxes >= 0) & (example.boxes <= example.size[::-1] * 2)).all()
                example.outlines()

    if target in ("voc", "coco", "csv", "yolo"):
        file = formats.WRITERS[target](folder)
    elif target == "data.yaml":
        file = formats.yolo(folder).parents[2] / target
        # A path such as "/" is a sound one, whose images would take long to list.
        return file, file.read_bytes(), bytes, lambda: find_splits(str(file))
    elif target == "label_map":
        file = formats.record(folder)
        return file, file.read_bytes(), bytes, lambda: read_label_map(str(file))
    elif target == "config":
        file, seed = folder / "config.yaml", (Path(__file__).parents[1] / "tiny.yaml").read_bytes()
        return file, seed, bytes, lambda: make_config(read_settings(str(file)))
    else:
        # With sound checksums, or few variations would reach the features.
        formats.record(folder, lambda *_: {"encoded": [b"x"], "object/mask": [b"y"]}, chosen="b")
        file = folder / "train.record"
        return (
            file,
            file.read_bytes()[12:-4],
            lambda x: framed(x) + x[:20] * (len(x) % 7 == 0),
            read_all,
        )
    return file, file.read_bytes(), bytes, read_all


def main(target, options, folder):
    file, seed, wrap, read = prepare(target, folder / "data")
    file.parent.mkdir(exist_ok=True)
    index_cache._keep = lambda *_: None
    warnings.simplefilter("error", RuntimeWarning)
    (folder / "corpus").mkdir()
    (folder / "corpus" / "seed").write_bytes(seed)
    quoted = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in WORDS)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in quoted))

    def try_one(content):
        file.write_bytes(wrap(content))
        try:
            read()
        except InputError as error:
            assert str(error)

    flags = [str(folder / "corpus"), f"-dict={folder}/words", "-timeout=20", "-rss_limit_mb=3000"]
    atheris.Setup([sys.argv[0], *flags, *options], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2:], Path(scratch))
