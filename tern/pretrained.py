"""Loading from the Hugging Face hub or a folder, with one clear error when it fails."""

from typing import Any

from transformers.utils import logging as transformers_logging

from tern.errors import TernError


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """`auto_class.from_pretrained`, without its reports on the layers and towers that we leave out on purpose."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        return auto_class.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise TernError(
            f"Cannot load the model {name!r}: {cause} Give a Hugging Face model's name, or a folder that holds one."
        ) from error
    finally:
        transformers_logging.set_verbosity(verbosity)
