"""This module has the commands that publish, convert or prepare models and datasets.

They are `push`, `export`, `stand-in` and `convert-elmo`.
"""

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
    parser.add_flag(
        "num_sentences", type=int, metavar="N", help="The number of rows in the training split."
    )
    parser.add_flag(
        "num_held_out",
        type=int,
        metavar="N",
        help="The number of rows in each of the validation and test splits.",
    )
    add_language_flags(parser)


def _dataset_settings(arguments: Namespace) -> Json:
    sizes = {"num_sentences": arguments.num_sentences, "num_held_out": arguments.num_held_out}
    return sizes | language_settings(arguments)


def _add_dataset_flags(parser: Parser) -> None:
    parser.add_flag(
        "configs",
        nargs="+",
        metavar="NAME",
        help="The configs of the dataset to include. The default is every config except the large "
        "ones whose names end in _full. Give all to include those too.",
    )
    _add_size_flags(parser)


def _add_repo_flags(parser: Parser) -> None:
    parser.add_flag(
        "private", action="store_const", const=True, help="Create the repository as a private one."
    )
    parser.add_flag("revision", help="The branch to push to. The default is main.")
    parser.add_flag(
        "token",
        help="A Hub token with write access. The default is HF_TOKEN, or the token that `hf auth "
        "login` stored.",
    )


def _chosen_configs(arguments: Namespace, dataset: str) -> list["GeneratedConfig"]:
    from tilt_hf.data.generated.catalogue import DATASETS

    kind = DATASETS[dataset]
    settings = _dataset_settings(arguments)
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
    """Run one of the scripts in `dataset_scripts/`, and return its exit status."""
    parser = Parser(description=description)
    destination = parser.add_mutually_exclusive_group(required=True)
    parser.add_flag(
        "output_dir",
        destination,
        type=Path,
        help="Build the dataset repository in this local folder instead of publishing it.",
    )
    parser.add_flag(
        "namespace", destination, help="Publish the dataset under this Hub user or organisation."
    )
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
    parser.add_argument(
        "what",
        metavar="DIR|artlang|nilm",
        help="The folder of a finished run, or the generated dataset artlang or nilm.",
    )
    parser.add_argument(
        "repo_id", metavar="REPO_ID", help="The Hub repository to push to, as OWNER/NAME."
    )
    _add_repo_flags(parser)
    parser.add_flag(
        "controls",
        nargs="+",
        metavar="DIR",
        help="More folders to search for the control runs whose scores the model card shows. The "
        "folders beside the run are always searched.",
    )
    parser.add_flag(
        "language",
        nargs="+",
        metavar="CODE",
        help="The model's languages for the model card, such as en.",
    )
    parser.add_flag(
        "datasets",
        nargs="+",
        metavar="ID",
        help="The Hub ids of the model's training data, for the model card.",
    )
    parser.add_flag(
        "base_model",
        metavar="ID",
        help="The Hub id of the model that the run started from, for the model card.",
    )
    parser.add_flag(
        "license",
        metavar="NAME",
        help="The model's licence for the model card, such as apache-2.0.",
    )
    parser.add_flag(
        "include_code",
        action="store_true",
        help="Also publish the Python code of your own layer or model class.",
    )
    parser.add_flag(
        "dry_run",
        action="store_true",
        help="Show the files and the model card that a run would publish, without pushing.",
    )
    _add_dataset_flags(parser)
    return _push


def _push(arguments: Namespace) -> None:
    card = {n: getattr(arguments, n) for n in ("language", "datasets", "base_model", "license")}
    if arguments.what in _DATASETS:
        for name, value in (card | {"controls": arguments.controls}).items():
            require(value is None, f"--{name} is for pushing a run, not a dataset. Leave it out.")
        require(
            not arguments.include_code,
            "--include_code is for pushing a run, not a dataset. Leave it out.",
        )
        require(
            not arguments.dry_run,
            "--dry_run is for pushing a run. To look at a dataset before you push it, write it "
            "to files with `tilt-hf export`.",
        )
        _push_dataset(arguments, arguments.what, arguments.repo_id)
        return
    for name, value in (_dataset_settings(arguments) | {"configs": arguments.configs}).items():
        require(value is None, f"--{name} is for pushing a dataset, not a run. Leave it out.")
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
    parser.add_argument("name", metavar="NAME", help=NAME_HELP)
    parser.add_flag(
        "output_dir", required=True, metavar="DIR", help="The folder to write the files to."
    )
    parser.add_flag(
        "format",
        default="parquet",
        help="The file format: parquet (the default), jsonl, text, conllu or lm-eval.",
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
    parser.add_argument(
        "folder",
        metavar="DIR",
        nargs="?",
        default=".",
        help="The folder from which you will call load_dataset. The default is the current folder.",
    )
    return _stand_in


def _stand_in(arguments: Namespace) -> None:
    from tilt_hf.data.generated.stand_in import write_stand_ins

    folder = Path(arguments.folder).expanduser()
    write_stand_ins(folder)
    print(f"load_dataset now finds tilt_hf/artlang and tilt_hf/nilm when run in {folder.resolve()}")


def declare_convert_elmo(parser: Parser) -> Command:
    parser.add_argument("options", metavar="OPTIONS", help="The path of AllenNLP's options.json.")
    parser.add_argument("weights", metavar="WEIGHTS", help="The path of AllenNLP's weights.hdf5.")
    parser.add_flag(
        "output_dir",
        required=True,
        metavar="DIR",
        help="A new or empty folder to save the checkpoint in.",
    )
    return _convert_elmo


def _convert_elmo(arguments: Namespace) -> None:
    tilt_hf.convert_elmo(arguments.options, arguments.weights, arguments.output_dir)
    print(f"The checkpoint is in {arguments.output_dir}")
