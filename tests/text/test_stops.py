from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.text.stops import StopMatcher

WORDS = st.text("ab", min_size=1, max_size=5)


@settings(max_examples=300)
@given(st.lists(WORDS, min_size=1, max_size=4), st.lists(st.text("abc", max_size=4)))
def test_it_finds_what_a_search_of_the_whole_text_finds(stops, pieces):
    matcher, text = StopMatcher(stops), ""
    for piece in pieces:
        safe, found = matcher.safe_length, matcher.add(piece)
        text += piece
        if hits := [(stop, text.find(stop)) for stop in stops if stop in text]:
            assert found == min(hits, key=lambda hit: hit[1] + len(hit[0]))
            assert safe <= found.begin
            return
        begins = [i for i in range(len(text) + 1) if any(s.startswith(text[i:]) for s in stops)]
        assert (found, matcher.safe_length) == (None, begins[0])
