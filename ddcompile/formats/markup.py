"""XML for XDSL, XMLBIF and Open-PSA: a tree with places and lower-case tags, and safe text to write."""

from __future__ import annotations

import html
import re
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from ddcompile.errors import Location, ModelError, TooLargeError
from ddcompile.formats.source import FileText

MAX_ENTITIES = 100
MAX_ENTITY_CHARACTERS = 1_000_000

HEADING = '<?xml version="1.0" encoding="UTF-8"?>'
# Readers strip the text of an element, and XML has no way to write most control characters.
UNSPELLABLE = re.compile(r"[\x00-\x1f\ufffe\uffff]|\A\s|\s\Z|\A\Z")

# The text is decoded already, so its declaration has no use. JavaBayes writes that in capitals, and some
# releases of aGrUM write comments with one dash; neither is XML.
_IGNORED = re.compile(r"<(?:\?(?i:xml)\s|!-(?!-))[^<>]*+>")


class Document:
    def __init__(self, source: FileText, root_tag: str) -> None:
        self._source = source
        self._places: dict[Element, tuple[int, int]] = {}
        self._entities = self._expansion = 0
        self.root = self._parse()
        if self.root.tag != root_tag.lower():
            raise ModelError(f"expected <{root_tag}>, not <{self.root.tag}>", self.at(self.root))

    def at(self, element: Element) -> Location:
        return self._location(*self._places[element])

    def _location(self, line: int, column: int) -> Location:
        lines = self._source.lines
        return Location(self._source.file, line, column + 1, lines[min(line, len(lines)) - 1])

    def _parse(self) -> Element:
        self._parser = parser = expat.ParserCreate()
        tree, places = TreeBuilder(), self._places

        def start(tag: str, attributes: dict[str, str]) -> None:
            element = tree.start(tag.rpartition(":")[2].lower(), attributes)
            places[element] = parser.CurrentLineNumber, parser.CurrentColumnNumber

        parser.buffer_text = True
        parser.specified_attributes = True  # A default in the DTD would be copied to every element.
        parser.StartElementHandler = start
        parser.EndElementHandler = tree.end
        parser.CharacterDataHandler = tree.data
        parser.EntityDeclHandler = self._declare_entity
        parser.SkippedEntityHandler = lambda name, _: self._declare_entity(name, False, None)
        try:
            parser.Parse(_IGNORED.sub(lambda found: re.sub(".", " ", found[0]), self._source.text), True)
        except expat.ExpatError as error:
            where = self._location(error.lineno, error.offset)
            raise ModelError(f"this is not well-formed XML: {expat.ErrorString(error.code)}", where) from None
        finally:
            parser.StartElementHandler = None  # It refers to the parser, and would keep the tree alive.
            del self._parser
        return tree.close()

    def _declare_entity(self, name: str, is_parameter: bool, value: str | None, *_: object) -> None:
        """With no entity inside another, what one expands to is known before it is used."""
        if is_parameter or value is None or "&" in value:
            raise ModelError(
                f"the XML entity {name!r} refers to another entity or file, and the limit is plain text",
                self._location(self._parser.CurrentLineNumber, self._parser.CurrentColumnNumber),
            )
        self._entities += 1
        self._expansion += len(value) * self._source.text.count(f"&{name};")
        if self._entities > MAX_ENTITIES or self._expansion > MAX_ENTITY_CHARACTERS:
            raise TooLargeError(
                f"{self._source.file} passes the limit of {MAX_ENTITIES} XML entities, "
                f"expanding to {MAX_ENTITY_CHARACTERS:,} characters in all"
            )

    def content(self, element: Element, tag: str) -> str:
        """The text of the element's only child with this tag, or nothing if it has none."""
        children = element.findall(tag)
        if len(children) > 1:
            raise ModelError(f"expected one <{tag}> here, not {len(children)}", self.at(children[1]))
        return children[0].text or "" if children else ""


def escaped(text: str) -> str:
    return html.escape(text, quote=False).replace('"', "&quot;")
