"""This module maps the subtests of the grammar benchmarks BLiMP and Zorro to what they test."""

from collections import defaultdict
from collections.abc import Collection

# The twelve phenomena of BLiMP (Warstadt et al., 2020), each with the prefixes of its paradigms'
# names. As in that paper, the two paradigms about animate subjects count as argument structure.
_BLIMP = {
    "anaphor agreement": ("anaphor_",),
    "argument structure": (
        *("animate_subject_", "causative", "drop_argument", "inchoative"),
        *("intransitive", "passive_", "transitive"),
    ),
    "binding": ("principle_A_",),
    "control and raising": (
        *("existential_there_object_raising", "existential_there_subject_raising"),
        *("expletive_it_object_raising", "tough_vs_raising_"),
    ),
    "determiner-noun agreement": ("determiner_noun_agreement_",),
    "ellipsis": ("ellipsis_",),
    "filler-gap": ("wh_questions_", "wh_vs_that_"),
    "irregular forms": ("irregular_past_participle_",),
    "island effects": (
        *("adjunct_island", "complex_NP_island", "coordinate_structure_constraint_"),
        *("left_branch_island_", "sentential_subject_island", "wh_island"),
    ),
    "NPI licensing": ("matrix_question_npi_", "npi_", "only_npi_", "sentential_negation_npi_"),
    "quantifiers": ("existential_there_quantifiers_", "superlative_quantifiers_"),
    "subject-verb agreement": (
        *("distractor_agreement_", "irregular_plural_subject_verb_"),
        "regular_plural_subject_verb_",
    ),
}


def phenomena_of(data: str, paradigms: Collection[str]) -> dict[str, list[str]] | None:
    """Group a grammar benchmark's subtests (paradigms) by the phenomenon that they test.

    Return None if the benchmark is neither BLiMP nor Zorro. `data` is the dataset's name.
    """
    grouped = defaultdict(list)
    for paradigm in paradigms:
        if data == "zorro":  # Zorro's files are named PHENOMENON-PARADIGM
            phenomenon = paradigm.rpartition("-")[0].replace("_", " ")
        else:
            matches = (name for name, prefixes in _BLIMP.items() if paradigm.startswith(prefixes))
            phenomenon = next(matches, "")
        if not phenomenon:
            return None
        grouped[phenomenon].append(paradigm)
    return {name: grouped[name] for name in sorted(grouped, key=str.casefold)}
