"""`tilt-hf push`, `tilt-hf export` and `tilt-hf stand-in`."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import tilt_hf
from tilt_hf.cli.arguments import Command, Parser
from tilt_hf.cli.browse import add_language_flags, language_settings
from tilt_hf.errors import require

if TYPE_CHECKING:
    from tilt_hf.data.configs import LanguageData


def _add_size_flags(parser: Parser) -> None:
    parser.add_flag("num_sentences", type=int, metavar="N", help="size of the training split")
    parser.add_flag("num_held_out", type=int, metavar="N", help="size of each other split")
    add_language_flags(parser)


def _dataset_settings(arguments: Namespace) -> dict[str, int]:
    sizes = {"num_sentences": arguments.num_sentences, "num_held_out": arguments.num_held_out}
    return sizes | language_settings(arguments)


def add_dataset_flags(parser: Parser) -> None:
    parser.add_flag(
        "configs",
        nargs="+",
        metavar="NAME",
        help="configs of the dataset (default: every language; all adds the _full ones)",
    )
    _add_size_flags(parser)


def add_repo_flags(parser: Parser) -> None:
    parser.add_flag("private", action="store_const", const=True, help="create it private")
    parser.add_flag("revision", help="branch to push to (default: main)")
    parser.add_flag("token", help="a write token (default: HF_TOKEN, or that of `hf auth login`)")


def chosen_configs(arguments: Namespace) -> list["LanguageData"]:
    from tilt_hf.data.configs import CONFIGS, FULL, LanguageData

    names = arguments.configs or [name for name in CONFIGS if not name.endswith(FULL)]
    settings = _dataset_settings(arguments)
    return [
        LanguageData.named(name, **settings) for name in (CONFIGS if names == ["all"] else names)
    ]


def push_configs(arguments: Namespace, repo_id: str) -> None:
    from tilt_hf.hub.push_dataset import push_dataset
    from tilt_hf.hub.repo import Repo

    configs = chosen_configs(arguments)
    options = {name: getattr(arguments, name) for name in ("private", "revision", "token")}
    repo = Repo(repo_id, "dataset", **options)
    push_dataset(configs, repo, print)
    print(f"Published at {repo.url}")


def declare_push(parser: Parser) -> Command:
    """Publish a finished run, or the dataset of languages, on the Hub."""
    parser.add_argument("what", metavar="DIR|artlang", help="a run folder, or the word artlang")
    parser.add_argument("repo_id", metavar="REPO_ID", help="owner/name")
    add_repo_flags(parser)
    parser.add_flag(
        "controls", nargs="+", metavar="DIR", help="more folders to search for a run's controls"
    )
    add_dataset_flags(parser)
    return _push


def _push(arguments: Namespace) -> None:
    if arguments.what == "artlang":
        require(not arguments.controls, "--controls is for pushing a run, not the dataset.")
        push_configs(arguments, arguments.repo_id)
        return
    for name, value in (_dataset_settings(arguments) | {"configs": arguments.configs}).items():
        require(value is None, f"--{name} is for pushing artlang, not a run.")
    options = {name: getattr(arguments, name) for name in ("private", "revision", "token")}
    url = tilt_hf.push_to_hub(
        arguments.what, arguments.repo_id, controls=arguments.controls or (), **options
    )
    print(f"Published at {url}")


def declare_export(parser: Parser) -> Command:
    """Write a language as Parquet, JSON Lines or plain text."""
    parser.add_argument("name", metavar="NAME", help="a language of `tilt-hf list`")
    parser.add_flag("output_dir", required=True, metavar="DIR")
    parser.add_flag("format", default="parquet", help="parquet (the default), jsonl or text")
    _add_size_flags(parser)
    return _export


def _export(arguments: Namespace) -> None:
    from tilt_hf.data.configs import LanguageData
    from tilt_hf.hub.export import export

    data = LanguageData.named(arguments.name, **_dataset_settings(arguments))
    files = export(data, Path(arguments.output_dir).expanduser(), arguments.format)
    print(f"{len(files)} files in {arguments.output_dir} hold {sum(data.sizes.values()):,} rows.")


def declare_stand_in(parser: Parser) -> Command:
    """Make load_dataset("tilt_hf/artlang", ...) work in a folder, without the Hub."""
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="(default: this one)")
    return _stand_in


def _stand_in(arguments: Namespace) -> None:
    from tilt_hf.data.local_card import write_stand_in

    card = write_stand_in(Path(arguments.folder).expanduser())
    print(f'load_dataset("tilt_hf/artlang", ...) now works in {card.parents[2].resolve()}')
