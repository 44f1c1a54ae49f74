"""The names in a model file, in whatever encoding it was saved."""

import pytest

import ddcompile as ddc

WORDS = {
    "utf-8": ("schön", "trüb"),
    "utf-16-le": ("schön", "trüb"),
    "cp1250": ("słońce", "śnieżyca"),
    "cp1251": ("солнце", "дождь"),
    "gbk": ("晴天", "下雨"),
    "cp932": ("晴れ", "くもり"),
}


def xdsl(declared, states):
    return (
        f'<?xml version="1.0" encoding="{declared}"?>\n<smile version="1.0" id="m"><nodes><cpt id="Sky">'
        f'<state id="{states[0]}"/><state id="{states[1]}"/><probabilities>0.5 0.5</probabilities>'
        "</cpt></nodes></smile>"
    )


@pytest.mark.parametrize("encoding", WORDS)
def test_the_encoding_is_detected(tmp_path, encoding):
    first, second = WORDS[encoding]
    heading = "# Öl und Wetter\n" if "utf" in encoding else ""
    (path := tmp_path / "sky.ddm").write_text(
        f"{heading}variable Sky in {{{first}, {second}}}; Sky ~ uniform", encoding
    )
    assert ddc.load(path).variables["Sky"] == (first, second)


@pytest.mark.parametrize(
    ("declared", "actual", "states"),
    [
        ("windows-1250", "cp1250", ("ń", "n")),
        ("ISO-8859-2", "iso-8859-2", ("ś", "ą")),
        ("Shift_JIS", "shift_jis", ("晴", "雨")),
        ("ISO-8859-1", "cp1252", ("año", "šé")),
        ("ISO-8859-1", "utf-8", ("año", "晴")),
    ],
)
def test_xml_is_read_as_it_declares(tmp_path, declared, actual, states):
    (path := tmp_path / "sky.xdsl").write_text(xdsl(declared, states), actual)
    assert ddc.load(path).variables["Sky"] == states


def test_a_named_encoding_overrules(tmp_path):
    (path := tmp_path / "sky.xdsl").write_text(xdsl("windows-1252", ("schön", "trüb")), "cp850")
    assert ddc.load(path, encoding="cp850").variables["Sky"] == ("schön", "trüb")
    with pytest.raises(ddc.ModelError, match=r"sky\.xdsl: byte \d+ is not utf-8.*sch"):
        ddc.load(path, encoding="utf-8")
    with pytest.raises(ddc.Error, match="not 'hex'"):
        ddc.load(path, encoding="hex")
