"""Searches for a few nodes that mend a model when they are kept in fp32. Each trial compiles and runs the model."""

from collections.abc import Callable, Sequence


def smallest_remedy(
    suspects: Sequence[str], mends: Callable[[Sequence[str]], bool], trials: int
) -> tuple[list[str], bool] | None:
    """Returns a set of suspects that `mends` accepted, and whether it was seen to need every one of them.

    The likeliest suspects come first. The result is None if even all of them together do not mend the model.
    """
    tried: dict[tuple[str, ...], bool] = {(): False}

    def works(names: Sequence[str]) -> bool:
        if tuple(names) not in tried:
            tried[tuple(names)] = mends(names)
        return tried[tuple(names)]

    kept = next((list(each) for each in (suspects[:1], suspects[:4], suspects[:16], suspects) if works(each)), None)
    if kept is None:
        return None
    stretch = len(kept)
    while stretch > 1:  # Drops the stretches that are not needed, the least likely first, and then shorter ones.
        stretch = (min(stretch, len(kept)) + 1) // 2
        for start in reversed(range(0, len(kept), stretch)):
            fewer = kept[:start] + kept[start + stretch :]
            if len(tried) > trials and tuple(fewer) not in tried:
                return kept, False
            if works(fewer):
                kept = fewer
    return kept, True
