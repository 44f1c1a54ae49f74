"""The interactive view of a circuit: one session and one front end, behind a notebook widget and a local server."""

import importlib.util

from ddcompile.errors import Error


def require(*packages: str) -> None:
    """Refuse to start without the extra, before any model is compiled."""
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise Error(f"the explorer needs {' and '.join(missing)}: pip install 'ddcompile[explore]'")


def front_end() -> tuple[str, str]:
    """The text of its ES module, and of its style sheet."""
    from importlib.resources import files

    folder = files(__name__)
    return (folder / "explorer.js").read_text("utf-8"), (folder / "explorer.css").read_text("utf-8")
