import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceplugin.agent.assignments import parse_assignments
from deviceplugin.errors import BadInputError
from deviceplugin.parsing.times import duration_text, parse_duration


def entry(fields):
    return parse_assignments(f"assignments:\n  - id: x\n    {fields}\n".encode(), "file")[0][0]


@given(st.integers(1, 3650 * 86400))
def test_a_printed_duration_is_read_back(seconds):
    assert parse_duration(duration_text(seconds), "it") == seconds


def test_a_short_form_drops_the_small_units():
    assert [duration_text(s, units=2) for s in (0, 59, 3725, 86400 + 60, 90000)] == ["0s", "59s", "1h2m", "1d", "1d1h"]


@pytest.mark.parametrize("text", ["1h30m", "90m", "1H 30M", "5400s", "'0d1h30m0s'"])
def test_durations_as_people_write_them(text):
    assert entry(f"expiresAfter: {text}").expires_after == 5400


@pytest.mark.parametrize("text", ["1970-01-02T00:00:00Z", "1970-01-02 01:00:00+01:00", "1970-01-02T00:00:00.000000Z"])
def test_times_with_any_zone(text):
    assert entry(f"requestedAt: {text}").requested_at == 86400


@pytest.mark.parametrize(
    "fields",
    [
        *(f"expiresAfter: {text}" for text in ("2", "0s", "-1h", "1.5h", "30m1h", "1 5m", "2 hours", "3651d")),
        *(f"requestedAt: {text}" for text in ("2027-01-31", "2027-01-31T09:30:00", "now", "0001-01-01T00:00:00Z")),
        *(f"count: {text}" for text in ("0", "-1", "1.5", "two", "257")),
        "queue: maybe",
    ],
)
def test_a_bad_value_is_named_with_what_is_allowed(fields):
    with pytest.raises(BadInputError, match=f"{fields.partition(':')[0]} is .*allowed: "):
        entry(fields)
