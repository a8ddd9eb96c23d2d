"""The copying lessons, with `markov_topics` mixed into their last 300 steps."""

from tilt_hf import Curriculum, Stage


class Mixed(Curriculum):
    stages = (
        Stage("previous_word", 100, 32),
        Stage("repeats", 600, 40, until=0.6),
        Stage("phrases", 600, (40, 256)),
        Stage("phrases+markov_topics", 300, 256, lesson_share=0),
    )
