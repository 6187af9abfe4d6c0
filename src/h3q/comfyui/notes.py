"""Telling the user what the node does: in its box in the interface, and on the console."""

import logging
import sys
from collections.abc import Sequence

from h3q.errors import printable

log = logging.getLogger(__name__)


class Notes:
    """One node's lines: those that are fixed when it runs, and those that each step of sampling can replace."""

    def __init__(self, node_id: str | None, fixed: Sequence[str]) -> None:
        self._node_id = node_id
        self._fixed = list(fixed)
        self.lines: list[str] = []
        self._replace([])

    def show(self, lines: Sequence[str]) -> None:
        """Put these lines after the fixed ones, if they aren't there already."""
        if self._replace(lines):
            self._send()

    def _replace(self, lines: Sequence[str]) -> bool:
        """Log the lines that are new, and return whether anything changed."""
        previous = self.lines
        self.lines = [printable(line) for line in (*self._fixed, *lines)]
        for line in self.lines:
            if line not in previous:
                log.warning("h3q: %s", line)
        return self.lines != previous

    def _send(self) -> None:
        """Send the lines as the node's output again. Later nodes' patches show only once sampling has begun."""
        server_class = getattr(sys.modules.get("server"), "PromptServer", None)
        server = getattr(server_class, "instance", None)
        if server is None or self._node_id is None or server.client_id is None:
            return
        message = {
            "node": self._node_id,
            "display_node": self._node_id,
            "output": {"text": self.lines},
            "prompt_id": getattr(server, "last_prompt_id", None),
        }
        server.send_sync("executed", message, server.client_id)
