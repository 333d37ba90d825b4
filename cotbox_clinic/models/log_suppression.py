"""Scoped suppression of transformers' output."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers.utils import logging


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress transformers' warnings and progress bars, and restore the process-wide settings afterwards."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        with disable_progress_bars():  # The hub's download bars.
            yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
