"""Short film reviews from a small grammar. They are written and labelled by a model."""

import csv
import random
from pathlib import Path

SUBJECTS = ("the film", "the plot", "her performance", "the dialogue", "the ending", "the score", "the cast", "it")
VERDICTS = {
    0: ("is dull", "wastes two long hours", "makes no sense at all", "is not what it could have been", "drags"),
    1: ("is wonderful", "is a delight from start to finish", "moved me to tears", "is better than it sounds", "works"),
}
ENDINGS = (".", ", I think.", ", although the rest is hard to judge, and my friends, who saw it twice, disagree.")


def reviews(count: int, seed: int) -> list[tuple[str, int]]:
    """All differ. Most have a "but", so that some are close calls, as real reviews are."""
    chance, found = random.Random(seed), {}

    def clause(label: int) -> str:
        return f"{chance.choice(SUBJECTS)} {chance.choice(VERDICTS[label])}"

    while len(found) < count:
        label = chance.randrange(2)
        opening = f"{clause(1 - label)}, but " if chance.random() < 0.6 else ""
        found[f"{opening}{clause(label)}{chance.choice(ENDINGS)}".capitalize()] = label
    return list(found.items())


def write_reviews(path: Path, rows: list[tuple[str, int]]) -> Path:
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("sentence", "label"), *rows])
    return path
