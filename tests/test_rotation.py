from hypothesis import given
from hypothesis import strategies as st

from tests.rotation import dealt


@given(st.dictionaries(st.text(), st.integers(1, 600), min_size=1), st.integers(1, 5))
def test_each_file_has_one_turn_and_the_turns_are_about_as_long(seconds, turns):
    turn_of = dealt(seconds, turns)
    totals = [sum(seconds[x] for x in seconds if turn_of[x] == n) for n in range(turns)]
    assert sum(totals) == sum(seconds.values())
    assert max(totals) - min(totals) <= max(seconds.values())
    assert dealt(dict(reversed(seconds.items())), turns) == turn_of
