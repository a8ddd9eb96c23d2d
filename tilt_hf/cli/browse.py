"""`tilt-hf list` and `tilt-hf sample`."""

import json
from argparse import Namespace

from tilt_hf.cli.arguments import Command, Parser
from tilt_hf.cli.language_flags import NAME_HELP, add_language_flags, language_settings
from tilt_hf.errors import require, unknown_name
from tilt_hf.settings.presets import PRESETS
from tilt_hf.settings.transferring import CONTROLS, TASKS


def declare_list(parser: Parser) -> Command:
    """Show the languages, data, tasks, controls, studies and presets."""
    return _list


def _list(arguments: Namespace) -> None:
    from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, WIKIPEDIAS
    from tilt_hf.study.builtin import BUILT_IN, title_of
    from tilt_hf.synthetic.nilm.registry import NILM_TASKS, describe_task
    from tilt_hf.synthetic.registry import LANGUAGES, get_language

    preset = "{num_hidden_layers} x {hidden_size}, {max_steps:,} steps over {vocab_size:,} words"
    sections = {
        "Languages (--source)": {
            name: get_language(name, vocab_size=4).description for name in LANGUAGES
        },
        "Corpora on the Hub (--source)": WIKIPEDIAS
        | {name: corpus.description for name, corpus in HUB_CORPORA.items()},
        "Tasks (--task)": TASKS,
        "Data (--data)": {name: data.description for name, data in NAMED_DATA.items()},
        "NILM tasks (--data)": {name: describe_task(name, t) for name, t in NILM_TASKS.items()},
        "Controls (--control)": CONTROLS,
        "Studies (tilt-hf run)": {name: title_of(name) for name in BUILT_IN},
        "Presets (--preset)": {
            name: preset.format(**values["shape"], **values["pretrain"])
            for name, values in PRESETS.items()
        },
    }
    for index, (title, entries) in enumerate(sections.items()):
        print("\n" * bool(index) + title)
        width = max(map(len, entries))
        for name, description in entries.items():
            print(f"  {name:{width}}  {description}")


def declare_sample(parser: Parser) -> Command:
    """Print the first sentences of a language, or examples of a NILM task."""
    parser.add_argument("name", metavar="NAME", help=NAME_HELP)
    parser.add_argument("-n", type=int, default=5, help="how many (default: 5)")
    parser.add_flag("split", default="train", help="train (the default), validation or test")
    parser.add_flag("json", action="store_true", help="print whole rows, one JSON object a line")
    add_language_flags(parser)
    return _sample


def _sample(arguments: Namespace) -> None:
    from tilt_hf.synthetic.contract import loads_as_task
    from tilt_hf.synthetic.nilm.examples import NilmExamples
    from tilt_hf.synthetic.nilm.registry import NILM_TASKS
    from tilt_hf.synthetic.registry import LANGUAGES, get_language, is_language

    require(arguments.n > 0, f"-n must be at least 1, not {arguments.n}.")
    name, settings = arguments.name, language_settings(arguments)
    if not loads_as_task(name):
        if not is_language(name):
            raise unknown_name("language or task", name, [*LANGUAGES, *NILM_TASKS])
        language = get_language(name, **settings)
        for start in range(0, arguments.n, 4096):
            for row in language.rows(arguments.split, start, min(start + 4096, arguments.n)):
                print(json.dumps(row) if arguments.json else row["text"])
        return
    examples = NilmExamples(name, settings.pop("seed") or 0)
    for flag, value in settings.items():
        require(value is None, f"--{flag} shapes a language, but {name} is a NILM task.")
    for row in examples.rows(arguments.split, 0, arguments.n):
        answer = examples.task.classes[row["label"]]
        print(json.dumps(row) if arguments.json else f"{row['text']}\t{answer}")
