"""The explorer in a notebook. Requests and replies are the widget's custom messages."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import anywidget

from ddcompile.explorer import front_end
from ddcompile.explorer.session import Session

if TYPE_CHECKING:
    from ddcompile.api.posterior import Posterior


class Explorer(anywidget.AnyWidget):
    """Get one from `Model.explore` or `Fit.explore`."""

    _esm, _css = front_end()

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.on_msg(Explorer._reply)

    @property
    def evidence(self) -> dict[str, Any]:
        """The findings that are set now."""
        return self.posterior.evidence

    @property
    def posterior(self) -> Posterior:
        """The posterior that is shown."""
        return self._session.posterior

    def _reply(self, message: dict[str, Any], buffers: object) -> None:
        self._session.submit(
            message["request"], lambda reply: self.send({"id": message["id"], "reply": reply})
        )

    def __repr__(self) -> str:
        return f"<Explorer of {self._session.network.name!r}: a notebook shows it; elsewhere, use ddcompile explore>"
