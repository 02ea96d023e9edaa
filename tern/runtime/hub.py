"""Whether the Hugging Face hub can be reached. Its client would try for minutes on a node without a network."""

import logging
import sys
from functools import cache

from tern.errors import TernError

log = logging.getLogger(__name__)

_SECONDS_FOR_AN_ANSWER = 10


@cache  # so once for a model, whose files are fetched in several goes
def begin_download(repository: str) -> None:
    """Say that a download begins, which should not look like a hang; or refuse at once if it cannot."""
    from huggingface_hub import constants, get_session, hf_hub_url, utils

    try:
        get_session().head(hf_hub_url(repository, "config.json"), timeout=_SECONDS_FOR_AN_ANSWER)
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between versions
        raise TernError(
            f"{repository} is not on disk, and the Hugging Face hub cannot be reached ({type(error).__name__}). "
            "Run `tern fetch` on a machine that reaches it and has the same HF_HOME."
        ) from error
    log.info("Fetching %s from the Hugging Face hub, for this and later commands.", repository)
    if sys.stderr.isatty() and not constants.HF_HUB_DISABLE_PROGRESS_BARS:
        utils.enable_progress_bars()
