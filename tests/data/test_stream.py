import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.loading.canvas import Canvases, fitted_size, serving_canvases, usual_canvas
from hvd_detect.data.loading.stream import Stream

buckets = st.lists(st.integers(0, 3), min_size=1, max_size=200).map(np.array)
seeds = st.integers(0, 2**32 - 1)
sizes = st.lists(st.tuples(st.integers(1, 4000), st.integers(1, 4000)), min_size=1, max_size=30)


def canvases(sizes, **settings):
    return Canvases(np.array(sizes), DataConfig(**settings))


@given(buckets, seeds, st.integers(0, 5))
def test_each_epoch_holds_each_example_once(bucket_of, seed, epoch):
    count = len(bucket_of)
    assert sorted(Stream(bucket_of, seed).examples(epoch * count, count)) == list(range(count))


@given(buckets, seeds, st.integers(0, 10**9), st.integers(0, 40))
def test_a_position_means_the_same_however_the_stream_is_cut(bucket_of, seed, start, cut):
    for read in (Stream.examples, Stream.seeds):
        whole = read(Stream(bucket_of, seed), start, 40)
        assert (read(Stream(bucket_of, seed), start + cut, 40 - cut) == whole[cut:]).all()


def test_epochs_and_seeds_differ():
    first, second = (Stream(np.zeros(50, int), seed) for seed in (0, 1))
    requests = [first.examples(0, 50), first.examples(50, 50), second.examples(0, 50)]
    assert len({tuple(order) for order in requests}) == 3
    assert len({*first.seeds(0, 100), *second.seeds(0, 100)}) == 200


@given(sizes, st.integers(1, 5), st.data())
def test_a_steps_canvas_holds_its_images(sizes, most, data):
    chosen = canvases(sizes, size=1333, short_side=800, buckets=most)
    step = data.draw(st.lists(st.integers(0, len(sizes) - 1), min_size=1))
    assert (chosen.fitted[step] <= chosen.for_step(step)).all()
    assert (chosen.fitted <= np.array(chosen.buckets)[chosen.bucket_of]).all()
    assert len(chosen.buckets) <= most


def test_images_are_fitted_by_the_longer_side_the_shorter_or_a_stretch():
    assert fitted_size((480, 640), DataConfig(size=320)) == (240, 320)
    assert fitted_size((480, 640), DataConfig(size=1333, short_side=800)) == (800, 1067)
    assert fitted_size((1000, 100), DataConfig(size=1333, short_side=800)) == (1333, 133)
    assert fitted_size((480, 640), DataConfig(size=300, stretch=True)) == (300, 300)


def test_mixed_photographs_waste_little_on_padding_in_few_shapes():
    random = np.random.default_rng(0)
    aspects = random.choice([4 / 3, 3 / 2, 16 / 9, 1], 20000, p=[0.45, 0.35, 0.1, 0.1])
    wide = [(round(640 / aspect), 640) for aspect in aspects * random.uniform(0.95, 1.05, 20000)]
    chosen = canvases(
        wide[:15000] + [size[::-1] for size in wide[15000:]], size=1333, short_side=800
    )
    steps = Stream(chosen.bucket_of, 0).examples(0, 20000).reshape(-1, 16)
    used = [chosen.for_step(step) for step in steps]
    assert len(set(used)) <= 5
    assert chosen.fitted.prod(axis=1).sum() / (16 * np.prod(used, axis=1).sum()) > 0.85


@given(st.tuples(*[st.integers(1, 5000)] * 4), st.sampled_from([None, 100, 200]), st.booleans())
def test_some_serving_canvas_holds_any_image_and_the_first_the_usual_one(sides, short, stretch):
    config = DataConfig(size=200, short_side=short, stretch=stretch)
    canvases = np.array(serving_canvases(config, usual_canvas(np.array([sides[:2]]), config)))
    assert (canvases >= fitted_size(sides[2:], config)).all(axis=1).any()
    assert (canvases[0] >= fitted_size(sides[:2], config)).all()
