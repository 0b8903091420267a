"""Tells an operator's own program about an event."""

import logging
import shlex
import shutil
import subprocess
import sys

from sentinel_core.encoding import encode
from sentinel_core.errors import InputError

logger = logging.getLogger("sentinel_core")
_SECONDS = 600


class Hook:
    """A command that gets each event as JSON on its input. It runs without a shell."""

    def __init__(self, command: str) -> None:
        try:
            self._command = shlex.split(command)
        except ValueError as error:
            raise InputError(str(error)) from None
        if self._command and not shutil.which(self._command[0]):
            raise InputError(f"there is no program {self._command[0]}")

    def __call__(self, event: object) -> bool:
        """Whether the event was delivered. With an empty command, it always is."""
        if not self._command:
            return True
        try:
            finished = subprocess.run(
                self._command, input=encode(event), capture_output=True, timeout=_SECONDS
            )
            sys.stderr.write((finished.stdout + finished.stderr).decode(errors="replace"))
            finished.check_returncode()
        except (OSError, subprocess.SubprocessError) as error:
            logger.warning("the hook failed, and will be run again: %s", error)
            return False
        return True
