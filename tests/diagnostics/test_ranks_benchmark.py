"""The benchmark of scores against ranks never shows one recipe's runs as another's."""

import pytest

from benchmarks.ranks import claim


def test_the_same_recipe_goes_on_in_its_folder_and_another_is_refused(tmp_path):
    folder = tmp_path / "new"
    claim(folder, ["auto_small", "data.size=256"])
    (folder / "bccd-8").mkdir()
    with pytest.raises(SystemExit, match=r"runs of auto_small data\.size=256\. Give auto_nano"):
        claim(folder, ["auto_nano"])
    claim(folder, ["auto_small", "data.size=256"])


def test_runs_of_an_unknown_recipe_are_refused(tmp_path):
    (tmp_path / "bccd-8").mkdir()
    with pytest.raises(SystemExit, match="runs of an unknown recipe"):
        claim(tmp_path, ["auto_small"])
    assert not (tmp_path / "recipe.txt").exists()
