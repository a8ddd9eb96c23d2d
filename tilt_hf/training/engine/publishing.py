"""The end of a run: its card and results, and its push to the Hub."""

from pathlib import Path
from typing import Any

from tilt_hf.errors import TiltError
from tilt_hf.hub.model_card import CARD, render_model_card
from tilt_hf.hub.push_model import push_to_hub
from tilt_hf.hub.related import transfers_near
from tilt_hf.hub.repo import Repo, check_can_push
from tilt_hf.runs.folder import RunFolder
from tilt_hf.settings.common import RunSettings
from tilt_hf.storage.files import write_text


def conclude(folder: RunFolder, outcome: dict[str, Any], history: list[dict[str, Any]]) -> None:
    results = folder.results_of(outcome)
    card = render_model_card(results, nearby=transfers_near(folder.path))
    write_text(folder.path / CARD, card)
    folder.finish(results, history)


class Publisher:
    """Does `--push_to_hub`, and finds out before training whether it will be able to."""

    def __init__(self, settings: RunSettings) -> None:
        self.wanted = settings.push_to_hub
        self.folder = Path(settings.output_dir).expanduser()
        self.repo_id = settings.hub_model_id or self.folder.resolve().name
        self.options: dict[str, Any] = {
            "private": settings.hub_private_repo or None,
            "revision": settings.hub_revision,
            "token": settings.hub_token,
        }

    def check(self) -> None:
        if self.wanted:
            check_can_push(self.repo_id, self.options["token"])

    def prepare(self) -> None:
        if self.wanted:
            Repo(self.repo_id, "model", **self.options)

    def push(self) -> str | None:
        if not self.wanted:
            return None
        try:
            return push_to_hub(self.folder, self.repo_id, **self.options)
        except TiltError as error:
            raise TiltError(
                f"{error} The run is finished and whole in {self.folder}. The same command again "
                "only pushes it."
            ) from error
