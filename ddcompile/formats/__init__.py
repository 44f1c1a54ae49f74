"""Model files, read and written by extension. Each format's module is imported when it is first used."""

from __future__ import annotations

import dataclasses
import importlib
import os
import re
from collections.abc import Mapping
from typing import Any

from ddcompile.errors import Error, ModelError
from ddcompile.formats import foreign
from ddcompile.formats.files import SAVED_KINDS, FilePath, read_text, split_name, write_text
from ddcompile.model.network import Network

# Each of these modules has `parse(source) -> Network` and, if it is written too, `render(network) -> str`.
_MODULES = {
    ".ddm": "ddm",
    ".bif": "bif",
    ".net": "net",
    ".hugin": "net",
    ".oobn": "net",
    ".xdsl": "xdsl",
    ".xmlbif": "xmlbif",
    ".xml": "xmlbif",
    ".bifxml": "xmlbif",
    ".uai": "uai",
    ".dne": "dne",
    ".dnet": "dne",
    ".dsc": "dsc",
}
_READ_ONLY = (".oobn", ".dne", ".dnet", ".dsc")
_FAULT_TREE = re.compile(r"<(?:\w+:)?opsa-mef[\s/>]")


def read(path: FilePath, let: Mapping[str, Any] | None = None, encoding: str | None = None) -> Network:
    """The network in a file, named after it. `let` overrides the constants of a .ddm file."""
    file = os.fspath(path)
    kind = _kind(file, "read")
    if let and kind != "ddm":
        raise ModelError(f"{file} has no `let` to override: only a .ddm file has them")
    source = read_text(file, encoding)
    if kind != "ddm" and not source.text.strip():
        raise ModelError("the file is empty", source.locate(0))
    if kind == "bif" and source.text[:100].lstrip().startswith("<"):
        kind = "xmlbif"  # Weka and others call XMLBIF files .bif too.
    if kind == "xmlbif" and "opsa-mef" in source.text and _FAULT_TREE.search(source.text):
        kind = "opsa"
    parse = importlib.import_module(f"{__name__}.{kind}").parse
    try:
        network = parse(source, let) if let else parse(source)
    except ModelError as error:
        actual = foreign.extension_of(source.text)
        if actual is None or _MODULES.get(actual) == kind:
            raise
        advice = foreign.advice(actual) or f"it holds another format; give the file the extension {actual}"
        raise ModelError(advice, error.where) from None
    return dataclasses.replace(network, name=split_name(file)[0])


def write(network: Network, path: FilePath) -> None:
    """Write a network in the format that the extension names. A failure leaves any old file whole."""
    file = os.fspath(path)
    kind = _kind(file, "write")
    if kind != "ddm":
        network.closed(f"the format of {file}")
    write_text(file, importlib.import_module(f"{__name__}.{kind}").render(network))


def check_writable(path: FilePath) -> None:
    """Refuse an unknown extension, before long work whose result would then be lost."""
    _kind(os.fspath(path), "write")


def _kind(file: str, verb: str) -> str:
    """The name of the module for a file's extension."""
    extension = split_name(file)[1]
    known = [name for name in _MODULES if verb == "read" or name not in _READ_ONLY]
    if extension in known:
        return _MODULES[extension]
    if verb == "read" and "\n" in file:
        raise Error("load takes a file's path; for a model's text, use ddc.parse")
    if os.path.isdir(file):
        raise Error(f"cannot {verb} {file}: it is a folder")
    if kind := SAVED_KINDS.get(extension):
        raise Error(
            f"{file} names a {kind}, not a model: use load_{kind} and {kind}.save for it, "
            "or the commands query, batch, solve, sample and show"
        )
    if verb == "read" and (advice := foreign.advice(extension)):
        raise ModelError(f"cannot read {file}: {advice}")
    if extension in _READ_ONLY:
        raise Error(f"cannot write {file}: {extension} is only read; Netica, Hugin and bnlearn all open .net")
    raise Error(
        f"cannot {verb} {file}: a model's file name ends in one of {', '.join(known)}, perhaps with .gz"
    )
