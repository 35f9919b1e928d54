"""Telling whether two names of a task, a class or a category mean the same."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int

_WHOLE = re.compile(r"0*(\d+?)(?:\.0)?")
_TRUTH = {"true": "1", "false": "0"}


def canonical(name: object) -> str:
    """Without what saving a table again can change: letter case, 007 to 7, and True to 1."""
    text = str(name).strip().casefold()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else _TRUTH.get(text, text)


def like(labels: np.ndarray, names: np.ndarray) -> np.ndarray:
    """These `names` as numbers or truth values, if the `labels` are and they can be."""
    texts = list(map(canonical, names))
    if labels.dtype.kind not in "biuf" or not all(re.fullmatch(r"-?\d+", text) for text in texts):
        return names
    numbers = np.array(list(map(int, texts)))
    typed = numbers.astype(labels.dtype)
    return typed if (typed == numbers).all() else numbers


def matches(names: Iterable[object], known: Iterable[str]) -> Int[np.ndarray, " names"]:
    """Each name's place among the `known`, or -1. An exact match comes first."""
    exact = {name: place for place, name in enumerate(known)}
    alike = {canonical(name): place for name, place in exact.items()}
    return np.array([exact.get(str(name), alike.get(canonical(name), -1)) for name in names], int)


def class_numbers(names: np.ndarray, shared: Sequence[str]) -> Int[np.ndarray, " names"]:
    """A number for each of these distinct classes: its place among the `shared`, or one after."""
    numbers = np.full(len(names), -1)
    for place, index in enumerate(matches(shared, map(str, names))):
        if index >= 0 and (numbers[index] < 0 or str(names[index]) == shared[place]):
            numbers[index] = place
    numbers[numbers < 0] = len(shared) + np.arange(np.sum(numbers < 0))
    return numbers
