"""Brings the record of an earlier format up to the current one. The files are not changed."""

from typing import Any

# Format 3 changed only checkpoints, which are read in either layout: a resumed run has both.
FORMAT_VERSION = 3


# Each option added since 0.1.0, with the value under which runs behave as they did before it.
# A record that lacks one gets this value, never the option's default. Add to these; change none.
ADDED_OPTIONS = {
    "frequencies": None,
    "log_every": 0,
    "max_minutes": 0.0,
    "profile": False,
    "empty_contexts": 0.0,
    "start": "trend",
    "learn_prior": False,
    "unfamiliar": "warn",
}
_FORMER_DEFAULTS = {"loss": "gaussian", "num_iters": 6}  # Those of 0.1.0.


def migrate(stored: dict[str, Any]) -> None:
    """Changes what was read from config.json, in place."""
    # If it is not known, a value counts as chosen, unless it is a default that has since changed.
    former = [name for name, old in _FORMER_DEFAULTS.items() if stored["options"].get(name) == old]
    stored.setdefault("defaulted", former)
    # Nobody chose an option that did not exist, so the run's own command still resumes it.
    stored["defaulted"] += [name for name in ADDED_OPTIONS if name not in stored["options"]]
    stored["options"] = ADDED_OPTIONS | stored["options"]
    if (layout := stored["spec"]["format"])["kind"] == "table":
        # The run left out rows with a gap in any output, and its fingerprint rests on that.
        layout.setdefault("output_gaps", False)
    if stored["format_version"] < 2:
        _from_version_1(stored["options"], stored["spec"])


def _from_version_1(options: dict[str, Any], spec: dict[str, Any]) -> None:
    layout = spec["format"]
    if layout["kind"] != "table":
        return
    if layout["task"] and spec["task"] == "classification":
        options["frequencies"] = "balanced"
    layout |= {"task": [layout["task"]] if layout["task"] else [], "unused": [], "classes": None}
    for column in layout["inputs"]:
        if (day_first := column.pop("day_first", None)) is not None:
            column["spelling"] = "day first" if day_first else "month first"
    if layout["forecast"]:
        layout["forecast"]["replicates"] = True  # The data may have repeated a time, so allow it.
