"""Pretrain on a made-up language, and measure what transfers.

The names in `__all__` are the public interface. Each is imported on first use, so that importing
the package loads neither torch nor any Hugging Face library. The `Auto` classes of `transformers`
find the models all the same.
"""

import importlib
from typing import TYPE_CHECKING

from tilt_hf.models._registration import register_when_needed as _register_when_needed

__version__ = "0.1.0"
_register_when_needed()

_HOMES = {
    "Accuracy": "tasks.metrics",
    "ClassificationScores": "tasks.metrics",
    "RegressionScores": "tasks.metrics",
    "AttachmentScores": "tasks.metrics",
    "CopyGainCallback": "warmstart.lessons",
    "TiedEmbeddingsCallback": "warmstart.lessons",
    "Curriculum": "synthetic.curriculum",
    "CustomTask": "tasks.custom",
    "DataCollatorForArtlang": "data.artlang_training",
    "DataCollatorForCausalLM": "data.collators",
    "DataCollatorForClassification": "data.collators",
    "DataCollatorForDependencyParsing": "tasks.treebanks",
    "ElmoConfig": "models",
    "ElmoModel": "models",
    "FrozenEncoderCallback": "training.bodies.freezing",
    "Language": "synthetic.language",
    "Metric": "config.tasks",
    "NilmTask": "synthetic.nilm.task",
    "Perplexity": "tasks.metrics",
    "PretrainConfig": "config.pretrain",
    "RunResult": "runs",
    "Stage": "synthetic.curriculum",
    "Study": "study.study",
    "TiltConfig": "models",
    "TiltError": "errors",
    "TiltForCausalLM": "models",
    "TiltForDependencyParsing": "models",
    "TiltForMaskedLM": "models",
    "TiltForSequenceClassification": "models",
    "TiltModel": "models",
    "TiltPreTrainedModel": "models",
    "TransferConfig": "config.transfer",
    "TransferTrainer": "training.transfer.trainer",
    "audit": "data.audit",
    "check_contract": "synthetic.contract",
    "convert_elmo": "hub.allennlp",
    "corpus_lengths": "data.text.sentences",
    "describe": "inspection.description",
    "evaluate_run": "training.evaluating",
    "language_tokenizer": "data.artlang_training",
    "load_artlang": "data.generated.builders",
    "load_nilm": "data.generated.builders",
    "muon_optimizer": "training.engine.optimization",
    "parse_args": "cli.scripts",
    "parser_vocabulary": "tasks.treebanks",
    "pretrain": "training.pretrain.run",
    "push_to_hub": "hub.push_model",
    "read_conllu": "tasks.treebanks",
    "register_control": "training.bodies.transplanting",
    "register_layer": "user_code.model_classes",
    "register_task": "tasks.registry",
    "save_user_code": "training.bodies.user_code",
    "transfer": "training.transfer.run",
    "transplant": "training.bodies.transplanting",
    "warm_start": "warmstart.lessons",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from tilt_hf.cli.scripts import parse_args
    from tilt_hf.config.pretrain import PretrainConfig
    from tilt_hf.config.tasks import Metric
    from tilt_hf.config.transfer import TransferConfig
    from tilt_hf.data.artlang_training import DataCollatorForArtlang, language_tokenizer
    from tilt_hf.data.audit import audit
    from tilt_hf.data.collators import DataCollatorForCausalLM, DataCollatorForClassification
    from tilt_hf.data.generated.builders import load_artlang, load_nilm
    from tilt_hf.data.text.sentences import corpus_lengths
    from tilt_hf.errors import TiltError
    from tilt_hf.hub.allennlp import convert_elmo
    from tilt_hf.hub.push_model import push_to_hub
    from tilt_hf.inspection.description import describe
    from tilt_hf.models import (
        ElmoConfig,
        ElmoModel,
        TiltConfig,
        TiltForCausalLM,
        TiltForDependencyParsing,
        TiltForMaskedLM,
        TiltForSequenceClassification,
        TiltModel,
        TiltPreTrainedModel,
    )
    from tilt_hf.runs import RunResult
    from tilt_hf.study.study import Study
    from tilt_hf.synthetic.contract import check_contract
    from tilt_hf.synthetic.curriculum import Curriculum, Stage
    from tilt_hf.synthetic.language import Language
    from tilt_hf.synthetic.nilm.task import NilmTask
    from tilt_hf.tasks.custom import CustomTask
    from tilt_hf.tasks.metrics import (
        Accuracy,
        AttachmentScores,
        ClassificationScores,
        Perplexity,
        RegressionScores,
    )
    from tilt_hf.tasks.registry import register_task
    from tilt_hf.tasks.treebanks import (
        DataCollatorForDependencyParsing,
        parser_vocabulary,
        read_conllu,
    )
    from tilt_hf.training.bodies.freezing import FrozenEncoderCallback
    from tilt_hf.training.bodies.transplanting import register_control, transplant
    from tilt_hf.training.bodies.user_code import save_user_code
    from tilt_hf.training.engine.optimization import muon_optimizer
    from tilt_hf.training.evaluating import evaluate_run
    from tilt_hf.training.pretrain.run import pretrain
    from tilt_hf.training.transfer.run import transfer
    from tilt_hf.training.transfer.trainer import TransferTrainer
    from tilt_hf.user_code.model_classes import register_layer
    from tilt_hf.warmstart.lessons import CopyGainCallback, TiedEmbeddingsCallback, warm_start


else:  # so that a type checker rejects a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tilt_hf' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tilt_hf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
