"""The token in a page's link. It is kept on the disk, so that a bookmark outlasts a restart."""

import os
import secrets
from pathlib import Path

from eftdist.storage import digest, write_private


class LinkToken:
    def __init__(self, identity: str, where: str) -> None:
        """`identity` is the source's. `where` is the invite or the folder, as the user named it."""
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "eftdist" / "pages"
        self.path = folder / digest(identity)
        of_release_4 = folder / digest(str(Path(where).expanduser().resolve()))
        if of_release_4.exists() and not self.path.exists():
            of_release_4.rename(self.path)
        if not self._stored():
            write_private(self.path, secrets.token_urlsafe(16) + "\n")
        self.text = self._stored()

    def _stored(self) -> str:
        try:
            return self.path.read_text().strip()
        except FileNotFoundError:
            return ""

    def is_withdrawn(self) -> bool:
        return self._stored() != self.text

    def matches(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), self.text.encode()) and not self.is_withdrawn()
