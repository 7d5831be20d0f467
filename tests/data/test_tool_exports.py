"""What labelling tools export is read as it was drawn."""

import base64
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask

from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.outlines import to_rle
from tests.data import formats
from tests.data import tool_exports as tools
from tests.data.formats import OBJECTS, SIZE, assert_clean, contents, look, replace_in, written
from tests.data.test_formats import SAVINGS
from tests.data.tool_exports import TOOLS

each_tool = pytest.mark.parametrize("write", TOOLS, ids=lambda x: x.__name__)


def messages(found):
    return "\n".join(map(str, found.problems))


def first_example(folder, **settings):
    found = look(folder, **settings)
    assert found.errors == []
    return found.splits["train"].examples[0]


def drawn(example, slot):
    return coco_mask.decode(to_rle(example.outlines()[slot], example.size)).astype(bool)


@each_tool
def test_each_export_is_found_and_read_however_it_was_saved(write, tmp_path):
    file = write(folder := tmp_path / "a [set]")
    text = file.read_text()
    for litter in (f"._{file.name}", ".DS_Store", "Thumbs.db", "README.txt"):
        (file.parent / litter).write_bytes(b"\0\5\x16\7")
    names = {"car": "cat", "van": "dog"}
    for save in SAVINGS.values():
        file.write_bytes(save(text))
        found = look(folder)
        assert (found.format, found.problems, list(found.splits)) == (TOOLS[write], [], ["train"])
        read = [
            [(names.get(x, x), box) for x, box in each] for each in contents(found.splits["train"])
        ]
        assert read == list(OBJECTS.values())


@each_tool
def test_a_git_lfs_pointer_is_named_as_one(write, tmp_path):
    written(write(tmp_path), "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7\n")
    assert "Git LFS pointer" in str(look(tmp_path).errors[0])


@pytest.mark.parametrize("format", formats.WRITERS)
@pytest.mark.parametrize("is_image", [False, True])
def test_so_is_one_in_the_older_formats_and_for_an_image(format, is_image, tmp_path):
    file = formats.WRITERS[format](tmp_path)
    file = (
        next(tmp_path.rglob("*.record" if format == "tfrecord" else "a.jpg")) if is_image else file
    )
    written(file, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7\n")
    assert f"{file}: is a Git LFS pointer" in str(look(tmp_path).errors[0])


@pytest.mark.parametrize(
    ("write", "old", "new", "message"),
    [
        (tools.kitti, "dog 0.00", "big dog 0.00", "a.txt, line 2: has 16 values"),
        (tools.visdrone, ",5,0", ",12,0", "a.txt, line 2: class 12 is not one of VisDrone's"),
        (tools.dota, "90 50", "9O 50", "a.txt, line 2: each corner must be a number"),
        (
            tools.labelimg_yolo,
            "\n1 ",
            "\n2 ",
            "line 2: class 2 is not among the 2 names in classes",
        ),
        (tools.labelme, '"label": "dog"', '"name": "dog"', "a.json, shape 2: 'label' is missing"),
        (
            tools.labelme,
            '"rectangle"\n  },',
            '"box"\n  },',
            'shape 1: its kind, "box", is not known',
        ),
        (tools.supervisely, '"dog"', '""', "a.jpg.json, object 2: it has no class"),
        (tools.cvat, 'xtl="90.00"', "", "annotations.xml, a.jpg, shape 2: xtl must be a number"),
        (tools.open_images, "0.0625", "10", "line 2: needs a LabelName, and corners that are fr"),
        (tools.makesense, "dog,90", "dog,x", "line 3: bbox_x must be a number"),
    ],
)
def test_a_fault_is_named_with_its_place(write, old, new, message, tmp_path):
    replace_in(write(tmp_path), old, new)
    assert [message in str(error) for error in look(tmp_path).errors] == [True]


def test_files_that_went_through_a_spreadsheet_give_the_same(tmp_path):
    replace_in(tools.visdrone(tmp_path / "visdrone"), ",", ";")
    assert look(tmp_path / "visdrone").counts()["train"]["boxes"] == 4
    tools.open_images(tmp_path / "open")
    written(next(tmp_path.rglob("classes.csv")), "cat;/m/0cat;a remark\ndog;/m/0dog;\n")
    assert_clean(tmp_path / "open")


def test_makesenses_early_files_have_no_header(tmp_path):
    tools.makesense(tmp_path, has_header=False)
    assert_clean(tmp_path)


def test_rows_of_images_that_were_not_downloaded_are_counted(tmp_path):
    tools.open_images(tmp_path)
    (tmp_path / "train" / "data" / "a.jpg").unlink()
    found = look(tmp_path)
    assert found.errors == [] and "the images of 2 rows are not under" in messages(found)


def test_darknets_classes_come_from_the_nearest_list_or_are_numbers(tmp_path):
    tools.labelimg_yolo(tmp_path / "day1")
    tools.labelimg_yolo(tmp_path / "day2")
    written(tmp_path / "day2" / "classes.txt", "dog\ncat\n")
    first, *_, fourth, _, _ = contents(look(tmp_path).splits["train"])
    assert [[name for name, _ in each] for each in (first, fourth)] == [
        ["cat", "dog"],
        ["dog", "cat"],
    ]
    written(tmp_path / "day2" / "obj.names", "a\nb\n")
    assert "could each name the classes" in messages(look(tmp_path / "day2"))
    assert look(tmp_path / "day2", label_map=str(tmp_path / "day2" / "obj.names")).classes == (
        "a",
        "b",
    )
    (tmp_path / "day1" / "classes.txt").unlink()
    found = look(tmp_path / "day1")
    assert found.classes == ("0", "1") and "the numbers are the names" in messages(found)


def test_a_rotated_box_becomes_its_upright_hull_with_a_notice(tmp_path):
    turned = 'xtl="20" ytl="10" xbr="60" ybr="70" rotation="90"'
    replace_in(
        tools.cvat(tmp_path / "cvat"), 'xtl="10.00" ytl="20.00" xbr="70.00" ybr="60.00"', turned
    )
    replace_in(tools.dota(tmp_path / "dota"), "10 20 70 20 70 60 10 60", "40 20 70 40 40 60 10 40")
    voc = formats.voc(tmp_path / "voc")
    written(voc, voc.read_text().replace("bndbox", "robndbox", 2))
    replace_in(
        voc, "<xmin>10", "<cx>40</cx><cy>40</cy><w>40</w><h>60</h><angle>1.5708</angle><xmin>10"
    )
    coco = formats.coco(tmp_path / "coco")
    written(coco, coco.read_text().replace("\n", "").replace(" ", ""))
    replace_in(coco, "[10,20,60,40]", '[20,10,40,60],"attributes":{"rotation":270.0}')
    for folder in tmp_path.iterdir():
        (notice,) = assert_clean(folder).problems
        assert "upright hull" in notice.message


def test_labelmes_shapes_give_boxes_masks_and_regions(tmp_path):
    def shape(kind, points, label="cat", **more):
        return {"label": label, "points": points, "shape_type": kind} | more

    patch = base64.b64encode(formats.png(np.eye(4, dtype=np.uint8))).decode()
    shapes = [
        shape("polygon", [[0, 0], [10, 0], [0, 10]], group_id=1),
        shape("circle", [[50, 50], [56, 58]]),
        shape("polygon", [[20, 20], [30, 20], [30, 30]], group_id=1),
        shape("mask", [[100, 60], [103, 63]], mask=patch),
        shape("point", [[5, 5]]),
        shape("rectangle", [[1, 1], [9, 9]], "__ignore__"),
    ]
    tools.labelme_file(tools.labelme(tmp_path), shapes)
    example = first_example(tmp_path)
    assert example.boxes.tolist() == [
        [0, 0, 30, 30],
        [40, 40, 60, 60],
        [100, 60, 104, 64],
        [1, 1, 9, 9],
    ]
    assert example.areas[:3] == pytest.approx([100, 314, 4], rel=0.01)
    assert example.crowd.tolist() == [False, False, False, True]
    assert "shape 5: a point has no box" in messages(look(tmp_path))


def test_superviselys_bitmaps_and_holes_are_kept(tmp_path):
    ring = {
        "exterior": [[0, 0], [40, 0], [40, 40], [0, 40]],
        "interior": [[[10, 10], [30, 10], [30, 30], [10, 30]]],
    }
    objects = [
        {"geometryType": "polygon", "points": ring},
        tools.supervisely_bitmap(np.tri(3, 5, dtype=np.uint8), [7, 9]),
    ]
    tools.supervisely_file(
        tools.supervisely(tmp_path), [x | {"classTitle": "cat"} for x in objects]
    )
    example = first_example(tmp_path)
    assert drawn(example, 0).sum() == example.areas[0] == 1200 and not drawn(example, 0)[20, 20]
    assert example.boxes[1].tolist() == [7, 9, 10, 12]
    assert (drawn(example, 1)[9:12, 7:12] == np.tri(3, 5)).all()


def test_cvats_masks_subsets_and_tracks_are_read(tmp_path):
    file = tools.cvat(tmp_path / "project")
    mask = (
        '<mask label="cat" rle="1, 2, 2, 1" left="4" top="6" width="3" height="2"/><tag label="x"/>'
    )
    replace_in(
        file, 'name="a.jpg" width="160" height="120">', f'name="a.jpg" subset="Train">{mask}'
    )
    replace_in(file, 'name="b.jpg"', 'name="b.jpg" subset="Validation"')
    found = look(file.parent)
    assert {x: list(y.examples.ids) for x, y in found.splits.items()} == {
        "train": ["a", "c"],
        "val": ["b"],
    }
    assert drawn(first_example(file), 0)[6:8, 4:7].tolist() == [[0, 1, 1], [0, 0, 1]]
    (tmp_path / "video" / "images").mkdir(parents=True)
    shutil.copy(
        file.parent / "images" / "a.jpg", tmp_path / "video" / "images" / "frame_000007.PNG"
    )
    boxes = (f'<box frame="7" outside="{n}" xtl="1" ytl="2" xbr="3{n}" ybr="40"/>' for n in (0, 1))
    written(
        tmp_path / "video" / file.name,
        f'<annotations><track label="cat">{"".join(boxes)}</track></annotations>',
    )
    assert first_example(tmp_path / "video").boxes.tolist() == [[1, 2, 30, 40]]


def test_regions_that_a_public_set_ignores_are_no_class(tmp_path):
    replace_in(tools.kitti(tmp_path / "kitti"), "dog", "DontCare")
    replace_in(tools.visdrone(tmp_path / "visdrone"), ",1,5,", ",0,0,")
    for folder in tmp_path.iterdir():
        assert len(look(folder).classes) == 2 and first_example(folder).crowd.tolist() == [
            False,
            True,
        ]


@given(arrays(bool, st.tuples(*[st.integers(1, 9)] * 2)), st.integers(-3, 9), st.integers(-3, 9))
def test_a_bitmap_lands_where_it_was_drawn(pixels, left, top):
    whole = np.zeros((30, 30), bool)
    whole[top + 10 : top + 10 + len(pixels), left + 10 : left + 10 + pixels.shape[1]] = pixels
    expected, figure = whole[10:18, 10:19], drawn_shapes.bitmap("x", pixels, (left, top), (8, 9))
    assert figure.area == expected.sum()
    if expected.any():
        assert (coco_mask.decode(figure.outline) == expected).all()
        rows, columns = np.nonzero(expected)
        assert list(figure.box) == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@given(st.floats(1, 99), st.floats(1, 99), st.floats(-720, 720))
def test_a_hull_is_as_trigonometry_says(width, height, degrees):
    x0, y0, x1, y1 = drawn_shapes.rotated("x", (5, 7, 5 + width, 7 + height), degrees).box
    cos, sin = abs(np.cos(np.radians(degrees))), abs(np.sin(np.radians(degrees)))
    expected = width * cos + height * sin, width * sin + height * cos, 10 + width, 14 + height
    assert (x1 - x0, y1 - y0, x0 + x1, y0 + y1) == pytest.approx(expected, abs=0.011)


@pytest.mark.parametrize("visible", ["", " 1", " 2"])
def test_landmarks_do_not_pass_for_a_polygon(visible, tmp_path):
    def line(name, x0, y0, x1, y1):
        places = [(0.3, 0.3), (0.7, 0.3), (0.35, 0.7), (0.65, 0.7)]
        points = ((x0 + u * (x1 - x0), y0 + v * (y1 - y0)) for u, v in places)
        marks = (f" {x / SIZE[1]:.4f} {y / SIZE[0]:.4f}{visible}" for x, y in points)
        return tools.yolo_line(name, x0, y0, x1, y1) + "".join(marks)

    tools.lines(formats.yolo(tmp_path).parent, line)
    assert "data.yolo_points=landmarks" in str(look(tmp_path).errors[0])
    assert_clean(tmp_path, yolo_points="landmarks")


@pytest.mark.parametrize("corners", [3, 4, 6, 12, 40])
def test_polygons_with_equally_many_corners_do_not_pass_for_landmarks(corners, tmp_path):
    def line(name, x0, y0, x1, y1):
        angles = np.linspace(0, 2 * np.pi, corners, endpoint=False) + x0
        x, y = x0 + x1 + (x1 - x0) * np.cos(angles), y0 + y1 + (y1 - y0) * np.sin(angles)
        return "0 " + " ".join(f"{a / 320:.4f} {b / 240:.4f}" for a, b in zip(x, y, strict=True))

    tools.lines(formats.yolo(tmp_path).parent, line)
    assert first_example(tmp_path).outlines()[0][0].size == 2 * corners
