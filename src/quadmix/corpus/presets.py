"""Layouts of well-known corpora."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Preset:
    quality: dict[str, str]  # criterion → column
    domain: str | None = None
    rename: Callable[[str], str | None] = field(default=str)  # a domain column's label → the domain; None is missing
    url: str | None = None  # where the corpus is, if its name can stand for it
    telltale: str | None = None  # a column that `inspect` also looks for, where the others have common names


# Essential-Web's domains, by the first two digits of a document's Dewey-like code. The order is liujin99/quadmix's.
_DEWEY = {
    "Computers_and_Electronics": [0],
    "News_and_General_Works": [*range(1, 10)],
    "Philosophy_and_Psychology": [*range(10, 20)],
    "Religion": [*range(20, 30)],
    "Law_and_Government": [32, 34],
    "Economics_and_Finance": [33],
    "Education": [37],
    "People_and_Society": [30, 31, 35, 36, 38, 39, 92],
    "English_Language": [40, 41, 42],
    "Mathematics": [51],
    "Physics_and_Chemistry": [53, 54],
    "Earth_and_Life_Sciences": [50, 52, *range(55, 60)],
    "Medicine_and_Health": [61],
    "Business_and_Management": [65],
    "Engineering": [60, 62, *range(66, 70)],
    "Agriculture": [63],
    "Arts_and_Entertainment": [*range(70, 79)],
    "Sports_and_Recreation": [79],
    "Books_and_Literature": [*range(80, 90)],
    "History": [90, *range(93, 100)],
    "Geography_and_Travel": [91],
    "Home_Economics": [64],
}
_BY_PREFIX = {f"{prefix:02}": name for name, prefixes in _DEWEY.items() for prefix in prefixes}
_BY_NUMBER = {str(number): name for number, name in enumerate(_DEWEY)}
_ESSENTIAL_SCORES = {
    "dclm": "dclm",
    "fineweb_edu": "fineweb_edu_approx",
    "english": "english",
    "math_general": "eai_general_math",
    "math_openweb": "eai_open_web_math",
}

PRESETS = {
    "essential-web": Preset(
        {name: f"quality_signals.fasttext.{score}" for name, score in _ESSENTIAL_SCORES.items()},
        "eai_taxonomy.free_decimal_correspondence.primary.code",
        lambda code: _BY_PREFIX.get(code[:2]),
        "hf://datasets/EssentialAI/essential-web-v1.0/data",
    ),
    "quadmix-preprocessed": Preset(
        {name: f"qs_{score}" for name, score in _ESSENTIAL_SCORES.items()}, "domain", _BY_NUMBER.get
    ),
    "fineweb-edu": Preset({"fineweb_edu": "score", "english": "language_score"}, telltale="int_score"),
    "dclm": Preset({"dclm": "fasttext_openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train_prob"}),
    "dclm-parquet": Preset({"dclm": "fasttext_score"}),
    "weborganizer": Preset({"dclm": "@scores_dclm-fasttext", "fineweb_edu": "@scores_fineweb-edu"}, "@domains_topics"),
}
