"""The operating-system account that audit records name as the actor."""

import getpass
import os


def get_current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no passwd entry.
        return f"uid {os.getuid()}"
