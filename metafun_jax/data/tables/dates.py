"""The spellings of dates, which pandas parses, and the choice between those that fit a column."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

type Reading = pd.Series  # A time for each text, or NaT.

# Formats are written with a space for any separator.
_CLEAR = (
    "%Y %m %d",
    "%Y %m",
    "%m %Y",
    "%d %b %Y",
    "%b %d %Y",
    "%Y %b %d",
    "%b %Y",
    "%Y %b",
    "%G w %V %u",
)
_NAMED = ("%d %b %y", "%b %d %y", "%b %y")
# A column keeps to one of these, and may mix it with the clear formats.
SPELLINGS = {
    "day first": ("%d %m %Y", "%d %m %y", *_NAMED),
    "month first": ("%m %d %Y", "%m %d %y", *_NAMED),
    "year first": ("%y %m %d", "%y %b %d"),
}
# Dates that look like numbers: their digits, and how to set their parts apart.
_YEAR = r"((?:19|20)\d\d)"
COMPACT = {
    "YYYYMM": (rf"{_YEAR}\.?(\d\d)", r"\1-\2"),
    "YYYYMMDD": (rf"{_YEAR}(\d\d)(\d\d)", r"\1-\2-\3"),
    "YYYYMMDDhh": (rf"{_YEAR}(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:00"),
    "YYYYMMDDhhmm": (rf"{_YEAR}(\d\d)(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5"),
    "YYYYMMDDhhmmss": (rf"{_YEAR}(\d\d)(\d\d)(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    "MM.YYYY": (rf"(\d\d?)\.{_YEAR}", r"\2-\1"),
    "DDMMYYYY": (rf"(\d\d?)(\d\d){_YEAR}", r"\3-\2-\1"),
    "MMDDYYYY": (rf"(\d\d?)(\d\d){_YEAR}", r"\3-\1-\2"),
    "MMYYYY": (rf"(\d\d?){_YEAR}", r"\2-\1"),
    "YYYYQ": (rf"{_YEAR}\.?([1-4])", r"\1Q\2"),
    "YYYYWW": (rf"{_YEAR}(\d\d)", r"\1W\2"),
    "YYMMDD": (r"(\d\d)(\d\d)(\d\d)", r"\1-\2-\3"),
}
# Plain counters fit these too, so the values must be spaced more evenly as dates than as numbers.
_LIKE_COUNTERS = ("DDMMYYYY", "MMDDYYYY", "MMYYYY", "YYYYQ", "YYYYWW", "YYMMDD")
_ISO_DAY = r"\d{4}-\d\d-\d\d"
_CLOCK = (
    r"[ T,:_]+(\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)? ?(?:Z|UTC|GMT)?(?:[+-][\d:]+)?)"
    r"(?: \(.*\))?$"  # JavaScript adds the zone's name.
)
_TIDYING = (
    (r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*", ""),
    (r"(\d)(?:st|nd|rd|th)\b", r"\1"),
    (r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", r" \1 "),
    (r"[-/., ]+", " "),
    (r"^ | $", ""),
    (r"^(\d{4}) ?m", r"\1 "),
    (r"^([1-4])q ?", r"q\1 "),
    (r"^([qw]\d+) (\d{4})$", r"\2\1"),
    (r"^(\d{4}) ?w(\d+)$", r"\1 w \2 1"),
    *((rf"^(\d{{4}}) ?q{quarter}$", rf"\1 {3 * quarter - 2}") for quarter in range(1, 5)),
)
_LONGEST_RUN = 70  # Two-digit years that spread over more years have no clear century.
_LATEST_YEAR = 2049  # At which a run of two-digit years may end.


class Ambiguous(ValueError):
    """Its arguments are the doubt, and a text that shows it."""


def read(texts: pd.Series, preferred: str = "", near: int | None = None) -> tuple[Reading, str]:
    """Distinct `texts` in the spelling that reads the most. Of several, that is the `preferred`.

    Also gives the spelling's name, or "" if another would have read the same.
    """
    if compact := preferred if _fits(texts, preferred) else compact_spelling(texts):
        return _compact_reading(texts, compact, near), compact
    found = _best(readings(texts, near))
    if len(found) > 1 and "year first" in found and preferred != "year first":
        rival = found.pop("year first")
        if _likelier(rival.dropna(), (other := next(iter(found.values()))).dropna()):
            raise Ambiguous("could start or end with the year", _first_unlike(texts, rival, other))
    name, *others = [preferred] if preferred in found else found
    times = found[name]
    if others and not (other := found[others[0]]).equals(times):
        raise Ambiguous("could be day/month or month/day", _first_unlike(texts, times, other))
    short = texts[times.notna() & ~texts.str.contains(r"\d{4}")]
    if near is None and len(short) and np.ptp(times[short.index].dt.year) > _LONGEST_RUN:
        raise Ambiguous("could be in either century", short.iloc[0])
    return times, "" if others else name


def evident(texts: pd.Series) -> str:
    """The spelling that distinct `texts` show by themselves, or ""."""
    try:
        return read(texts)[1]
    except Ambiguous:
        return ""


def readings(texts: pd.Series, near: int | None = None) -> dict[str, Reading]:
    """Distinct `texts` in each of the `SPELLINGS`, or under "" if the spelling makes no difference.

    Two-digit years get the century that is `near` that year, or else that makes them one run.
    """
    if texts.str.fullmatch(_ISO_DAY).all():  # By far the commonest needs no tidying.
        return {"": pd.to_datetime(texts, format="%Y-%m-%d", errors="coerce")}
    texts = texts.str.upper()
    clock = texts.str.extract(_CLOCK)[0] if texts.str.contains(":").any() else None
    day, days = pd.factorize(texts if clock is None else texts.str.replace(_CLOCK, "", regex=True))
    dotted = days.str.fullmatch(r"\d\d?\.\d\d?\.\d+")
    days = days.str.lower()
    for pattern, replacement in _TIDYING:
        days = days.str.replace(pattern, replacement, regex=True)
    words = days.to_numpy(object)

    found = {"": _parse(words, _CLEAR, near)}
    if (unclear := np.isnat(found[""])).any():
        clear = found.pop("")
        for name, formats in SPELLINGS.items():
            # No country that writes the month first sets it apart with dots.
            rest = unclear & ~(dotted & (name == "month first"))
            found[name] = clear.copy()
            found[name][rest] = _parse(words[rest], formats, near)
    since_midnight = pd.Timedelta(0) if clock is None else _since_midnight(clock)
    return {
        name: pd.Series(each[day], texts.index) + since_midnight for name, each in found.items()
    }


def compact_spelling(texts: pd.Series) -> str:
    """Which of `COMPACT` all these distinct numbers are in, or "" if they are just numbers."""
    if not len(texts) or not texts.str.fullmatch(r"[\d.]+").all():
        return ""
    unevenness = {}
    for name, (pattern, _) in COMPACT.items():
        if texts.str.fullmatch(pattern).all():
            times = _compact_reading(texts, name)
            if times.notna().all():
                unevenness[name] = _unevenness(times)
    best = min(unevenness, key=lambda name: round(unevenness[name], 1), default="")
    doubtful = best in _LIKE_COUNTERS
    return "" if doubtful and unevenness[best] > 0.9 * _unevenness(texts.astype(float)) else best


def _fits(texts: pd.Series, spelling: str) -> bool:
    return spelling in COMPACT and texts.str.fullmatch(COMPACT[spelling][0]).any()


def _compact_reading(texts: pd.Series, spelling: str, near: int | None = None) -> Reading:
    pattern, parts = COMPACT[spelling]
    found = readings(texts.str.replace(f"^{pattern}$", parts, regex=True), near)
    return found[""] if "" in found else found["year first"]


def _best(found: Mapping[str, Reading]) -> dict[str, Reading]:
    most = max(each.count() for each in found.values())
    return {name: each for name, each in found.items() if each.count() == most}


def _first_unlike(texts: pd.Series, one: Reading, other: Reading) -> str:
    return texts[((one != other) & (one.notna() | other.notna())).idxmax()]


def _parse(words: np.ndarray, formats: Iterable[str], near: int | None) -> np.ndarray:
    times, short = np.full(len(words), "NaT", "datetime64[us]"), np.zeros(len(words), bool)
    for form in formats:
        if (rest := np.isnat(times)).any():
            times[rest] = pd.to_datetime(words[rest], format=form, errors="coerce", cache=False)
            short[rest] = "%y" in form
    if (short := short & ~np.isnat(times)).any():
        months = times[short].astype("datetime64[M]")
        years = 1970 + months.astype(int) // 12
        start = _run_start(np.unique(years % 100)) if near is None else near - 50
        moved = months + (start + (years - start) % 100 - years).astype("timedelta64[Y]")
        times[short] += moved.astype("datetime64[D]") - months
    return times


def _run_start(years: np.ndarray) -> int:
    """The first of the shortest run of years that end in these sorted two digits."""
    gaps = np.diff(years, append=years[0] + 100)
    length, last = 100 - gaps.max(), years[gaps.argmax()]
    return int(_LATEST_YEAR - (_LATEST_YEAR - last) % 100 - length)


def _since_midnight(clock: pd.Series) -> pd.Series:
    """In UTC. Without its "GMT", an offset is read as people mean it, not as POSIX does."""
    clock = clock.fillna("00:00").str.replace(r"(?:UTC|GMT)([+-])", r"\1", regex=True)
    times = pd.to_datetime("1970-01-01 " + clock, format="mixed", utc=True, errors="coerce")
    return times - pd.Timestamp("1970", tz="UTC").as_unit("s")


def _likelier(times: Reading, other: Reading) -> bool:
    """Whether `times` are the more regular series or, failing that, much the shorter."""
    ours, theirs = _unevenness(times), _unevenness(other)
    if min(ours, theirs) < 1.5 and abs(np.log(ours / theirs)) > 0.1:
        return ours < theirs
    return 2 * (times.max() - times.min()) < other.max() - other.min()


def _unevenness(values: pd.Series) -> float:
    """1 for even steps, about 2 for random ones, and more for clumps."""
    gaps = np.diff(np.unique(values)).astype(float)
    return float(np.mean(gaps**2) / np.mean(gaps) ** 2) if len(gaps) else 1.0
