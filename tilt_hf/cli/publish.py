"""The commands that move models and data in and out: push, export, stand-in and convert-elmo."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import tilt_hf
from tilt_hf.cli.arguments import (
    NAME_HELP,
    Command,
    Parser,
    add_language_flags,
    exit_status,
    language_settings,
)
from tilt_hf.errors import require
from tilt_hf.storage import Json

if TYPE_CHECKING:
    from tilt_hf.data.generated.config import GeneratedConfig

_DATASETS = ("artlang", "nilm")


def _add_size_flags(parser: Parser) -> None:
    parser.add_flag("num_sentences", type=int, metavar="N", help="size of the training split")
    parser.add_flag("num_held_out", type=int, metavar="N", help="size of each other split")
    add_language_flags(parser)


def _dataset_settings(arguments: Namespace) -> Json:
    sizes = {"num_sentences": arguments.num_sentences, "num_held_out": arguments.num_held_out}
    return sizes | language_settings(arguments)


def _add_dataset_flags(parser: Parser) -> None:
    parser.add_flag(
        "configs",
        nargs="+",
        metavar="NAME",
        help="configs of the dataset (default: all but the _full ones; all adds those)",
    )
    _add_size_flags(parser)


def _add_repo_flags(parser: Parser) -> None:
    parser.add_flag("private", action="store_const", const=True, help="create it private")
    parser.add_flag("revision", help="branch to push to (default: main)")
    parser.add_flag("token", help="a write token (default: HF_TOKEN, or that of `hf auth login`)")


def _chosen_configs(arguments: Namespace, dataset: str) -> list["GeneratedConfig"]:
    from tilt_hf.data.generated.catalogue import DATASETS

    kind, settings = DATASETS[dataset], _dataset_settings(arguments)
    names = (
        kind.names if arguments.configs == ["all"] else arguments.configs or kind.published_names
    )
    return [kind.from_name(name, **settings) for name in names]


def _push_dataset(arguments: Namespace, dataset: str, repo_id: str) -> None:
    from tilt_hf.hub.push_dataset import push_dataset
    from tilt_hf.hub.repo import Repo

    configs = _chosen_configs(arguments, dataset)
    repo = Repo(repo_id, "dataset", **_repo_options(arguments))
    push_dataset(configs, repo, print)
    print(f"Published at {repo.url}")


def _repo_options(arguments: Namespace) -> Json:
    return {name: getattr(arguments, name) for name in ("private", "revision", "token")}


def dataset_script(dataset: str, description: str, argv: list[str]) -> int:
    """A script of `dataset_scripts/`. Returns its exit status."""
    parser = Parser(description=description)
    where = parser.add_mutually_exclusive_group(required=True)
    parser.add_flag("output_dir", where, type=Path, help="build it here, to look at first")
    parser.add_flag("namespace", where, help="publish it under this user or organisation")
    _add_repo_flags(parser)
    _add_dataset_flags(parser)

    def work() -> None:
        from tilt_hf.hub.push_dataset import build_dataset

        arguments = parser.parse_args(argv)
        if arguments.output_dir:
            build_dataset(_chosen_configs(arguments, dataset), arguments.output_dir, print)
        else:
            _push_dataset(arguments, dataset, f"{arguments.namespace}/{dataset}")

    return exit_status(work)


def declare_push(parser: Parser) -> Command:
    """Publish a finished run, or a generated dataset, on the Hub."""
    parser.add_argument("what", metavar="DIR|artlang|nilm", help="a run folder, or a dataset")
    parser.add_argument("repo_id", metavar="REPO_ID", help="owner/name")
    _add_repo_flags(parser)
    parser.add_flag(
        "controls", nargs="+", metavar="DIR", help="more folders to search for a run's controls"
    )
    card = "for a run's card: "
    parser.add_flag("language", nargs="+", metavar="CODE", help=f"{card}its languages, such as en")
    parser.add_flag("datasets", nargs="+", metavar="ID", help=f"{card}the Hub ids of its data")
    parser.add_flag("base_model", metavar="ID", help=f"{card}the Hub model that it started from")
    parser.add_flag("license", metavar="NAME", help=f"{card}its licence, such as apache-2.0")
    parser.add_flag(
        "include_code", action="store_true", help="also publish your own layer's or model's code"
    )
    parser.add_flag("dry_run", action="store_true", help="show a run's files and card, and stop")
    _add_dataset_flags(parser)
    return _push


def _push(arguments: Namespace) -> None:
    card = {n: getattr(arguments, n) for n in ("language", "datasets", "base_model", "license")}
    if arguments.what in _DATASETS:
        for name, value in (card | {"controls": arguments.controls}).items():
            require(value is None, f"--{name} is for pushing a run, not the dataset.")
        require(not arguments.include_code, "--include_code is for pushing a run, not the dataset.")
        require(not arguments.dry_run, "--dry_run is for pushing a run. Try `tilt-hf export`.")
        _push_dataset(arguments, arguments.what, arguments.repo_id)
        return
    for name, value in (_dataset_settings(arguments) | {"configs": arguments.configs}).items():
        require(value is None, f"--{name} is for pushing a dataset, not a run.")
    url = tilt_hf.push_to_hub(
        arguments.what,
        arguments.repo_id,
        controls=arguments.controls or (),
        include_code=arguments.include_code,
        dry_run=arguments.dry_run,
        **card,
        **_repo_options(arguments),
    )
    print(url if arguments.dry_run else f"Published at {url}")


def declare_export(parser: Parser) -> Command:
    """Write a language or a NILM task as files, or NILM as lm-evaluation-harness tasks."""
    parser.add_argument("name", metavar="NAME", help=NAME_HELP)
    parser.add_flag("output_dir", required=True, metavar="DIR")
    parser.add_flag(
        "format", default="parquet", help="parquet (the default), jsonl, text, conllu or lm-eval"
    )
    _add_size_flags(parser)
    return _export


def _export(arguments: Namespace) -> None:
    from tilt_hf.data.generated.catalogue import dataset_class_for
    from tilt_hf.hub.export import export

    if arguments.format == "lm-eval":
        from tilt_hf.data.generated.nilm import NilmConfig
        from tilt_hf.hub.lm_eval_tasks import export_tasks

        names = NilmConfig.names if arguments.name == NilmConfig.repo else [arguments.name]
        configs = [
            dataset_class_for(name).from_name(name, **_dataset_settings(arguments))
            for name in names
        ]
        tasks = export_tasks(configs, Path(arguments.output_dir).expanduser())
        print(
            f"Run these {len(tasks)} tasks with: lm_eval --include_path "
            f"{shlex.quote(arguments.output_dir)} --tasks nilm"
        )
        return
    data = dataset_class_for(arguments.name).from_name(
        arguments.name, **_dataset_settings(arguments)
    )
    files = export(data, Path(arguments.output_dir).expanduser(), arguments.format)
    print(f"{len(files)} files in {arguments.output_dir} hold {sum(data.sizes.values()):,} rows.")


def declare_stand_in(parser: Parser) -> Command:
    """Make load_dataset find tilt_hf/artlang and tilt_hf/nilm in a folder, without the Hub."""
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="(default: this one)")
    return _stand_in


def _stand_in(arguments: Namespace) -> None:
    from tilt_hf.data.generated.stand_in import write_stand_ins

    folder = Path(arguments.folder).expanduser()
    write_stand_ins(folder)
    print(f"load_dataset now finds tilt_hf/artlang and tilt_hf/nilm when run in {folder.resolve()}")


def declare_convert_elmo(parser: Parser) -> Command:
    """Turn AllenNLP's files of an ELMo model into a checkpoint."""
    parser.add_argument("options", metavar="OPTIONS", help="options.json")
    parser.add_argument("weights", metavar="WEIGHTS", help="weights.hdf5")
    parser.add_flag("output_dir", required=True, metavar="DIR")
    return _convert_elmo


def _convert_elmo(arguments: Namespace) -> None:
    tilt_hf.convert_elmo(arguments.options, arguments.weights, arguments.output_dir)
    print(f"The checkpoint is in {arguments.output_dir}")
