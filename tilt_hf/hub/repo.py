"""This module writes to a Hub repository, with early checks, retries and clear errors."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from huggingface_hub import CommitOperation, CommitOperationAdd, HfApi, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import parse_ratelimit_headers, validate_repo_id

from tilt_hf.errors import TiltError, require

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

# The Hub's client does not retry a commit that meets a rate limit, a 5xx or another commit.
_WAITS = (1, 4, 16)  # These are the seconds before each retry, unless the Hub names a time.
_LONGEST_WAIT = 300
# These statuses are worth a retry. A 412 means that someone else has just committed.
_TEMPORARY_STATUSES = (408, 412, 429, 500, 502, 503, 504)


def check_can_push(repo_id: str, token: str | None) -> None:
    """Raise an error if the repository id is invalid, offline mode is on, or there is no token.

    These checks need no network.
    """
    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        raise TiltError(
            f"{repo_id!r} is not a Hub id. Write owner/name, in letters, digits, - and _."
        ) from None
    require(
        not constants.HF_HUB_OFFLINE, "HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it."
    )
    require(
        token or get_token(),
        "Pushing to the Hub needs a token with write access. Run `hf auth login`, or set HF_TOKEN.",
    )


class Repo:
    """A `Repo` is a Hub repository that can be pushed to.

    Creating one checks write access, and creates the repository and the branch if they are missing.
    """

    def __init__(
        self,
        repo_id: str,
        kind: str,
        *,
        private: bool | None,
        revision: str | None,
        token: str | None,
        longest_wait: int = _LONGEST_WAIT,
    ) -> None:
        check_can_push(repo_id, token)
        self.longest_wait = longest_wait
        self.id = repo_id
        self.kind = kind
        self.revision = revision or constants.DEFAULT_REVISION
        self.api = HfApi(token=token)
        self.url = self.retrying(lambda: self._create(private))

    def _create(self, private: bool | None) -> str:
        url = self.api.create_repo(self.id, repo_type=self.kind, private=private, exist_ok=True)
        self.id = url.repo_id  # This includes the owner, even if the user left it out.
        self.api.auth_check(self.id, repo_type=self.kind, write=True)
        require(
            not private or self.api.repo_info(self.id, repo_type=self.kind).private,
            f"{self.id} already exists and is public, so a push to it would not be private. "
            "Make it private on the Hub, or choose another name.",
        )
        if self.revision != constants.DEFAULT_REVISION:
            self.api.create_branch(
                self.id, branch=self.revision, repo_type=self.kind, exist_ok=True
            )
        return str(url)

    def head(self) -> tuple[str, set[str]]:
        """Return the newest commit of the branch, and the names of its files."""
        sha = str(self.api.repo_info(self.id, repo_type=self.kind, revision=self.revision).sha)
        return sha, set(self.api.list_repo_files(self.id, repo_type=self.kind, revision=sha))

    def download(self, name: str, commit: str) -> str:
        return self.api.hf_hub_download(self.id, name, repo_type=self.kind, revision=commit)

    def upload_ahead(self, addition: CommitOperationAdd) -> None:
        """Upload a large file before its commit, so that its bytes can be freed from memory."""
        self.api.preupload_lfs_files(
            self.id, [addition], repo_type=self.kind, revision=self.revision
        )

    def commit(
        self, operations: Sequence[CommitOperation], message: str, parent: str | None = None
    ) -> None:
        self.api.create_commit(
            self.id,
            operations,
            commit_message=message,
            repo_type=self.kind,
            revision=self.revision,
            parent_commit=parent,
        )

    def retrying(self, work: Callable[[], Result]) -> Result:
        """Call `work`, retry it after a temporary failure, and raise a `TiltError` if it fails."""
        waits = list(_WAITS)
        while True:
            try:
                return work()
            except Exception as error:
                cause = _network_cause(error)
                if cause is None:
                    raise
                response = cause.response if isinstance(cause, HfHubHTTPError) else None
                status = _xet_status(cause) if response is None else response.status_code
                problem = self._describe(status, cause)
                if not waits or (status is not None and status not in _TEMPORARY_STATUSES):
                    raise TiltError(f"Cannot push to {self.id}: {problem}") from error
                default_wait = waits.pop(0)
                requested_wait = _requested_wait(response)
                wait = (
                    default_wait
                    if requested_wait is None
                    else min(requested_wait, self.longest_wait)
                )
                logger.warning("Trying again in %d s: %s", wait, problem)
                time.sleep(wait)

    def _describe(self, status: int | None, error: BaseException) -> str:
        problems = {
            None: f"the connection to {self.api.endpoint} failed ({error}).",
            401: "the Hub does not accept the token. Run `hf auth login`, or check HF_TOKEN.",
            403: "the token has no permission to write there. Use a write token, and your own "
            "name or an organisation of yours as the owner.",
            429: "the Hub's rate limit was reached.",
        }
        reason = getattr(error, "server_message", None) or "no reason given"
        return problems.get(status, f"the Hub answered {status} ({reason}).")


def _xet_status(error: BaseException) -> int | None:
    """Return the HTTP status in an error's text from Xet, the Hub's storage client, if it has one.

    That client raises `ConnectionError` even when the server has answered with a refusal.
    """
    match = re.search(r"HTTP status (?:client|server) error \((\d{3})", str(error))
    return int(match[1]) if match else None


def _requested_wait(response: Any) -> int | None:
    """Return the seconds that a response asks us to wait, if it says so.

    The Hub uses the header `RateLimit`, and a proxy uses `Retry-After`.
    """
    if response is None:
        return None
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds + 1
    seconds = response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdigit() else None


def _network_cause(error: BaseException | None) -> BaseException | None:
    """Return the HTTP or connection error that caused `error`, if there is one."""
    while error is not None:
        # Classes are matched by name, since releases of huggingface_hub use different HTTP
        # libraries.
        names = {kind.__name__ for kind in type(error).__mro__}
        if isinstance(error, HfHubHTTPError | ConnectionError) or "TransportError" in names:
            return error
        error = error.__cause__
    return None
