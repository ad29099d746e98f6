"""Converts a gate to the TOML keys and values of a registry entry."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from ..._common.gate import Gate
from ..._common.selector import Parameters

_LINE_LIMIT = 100


def settings_of(gate: Gate) -> dict[str, str]:
    """Return the keys of the registry entry for ``gate``, each with its value formatted as TOML."""
    settings = {}
    if gate.torch:
        settings["torch"] = _strings([str(specifier) for specifier in gate.torch.specifiers])
    if gate.untested:
        settings["untested"] = _strings([str(specifier) for specifier in gate.untested.specifiers])
    if gate.python:
        settings["python"] = _strings([str(specifier) for specifier in gate.python.specifiers])
    if gate.platform:
        settings["platform"] = _strings(gate.platform)
    if gate.device:
        settings["device"] = _strings(gate.device)
    if gate.action == "skip":
        settings["action"] = string("skip")
    else:
        settings["raises"] = _strings(gate.raised_names)
    if gate.match:
        settings["match"] = string(gate.match.pattern)
    if not gate.strict:
        settings["strict"] = "false"
    if gate.selector and gate.selector.parameters:
        settings["parameters"] = _parameters(gate.selector.parameters)
    if gate.selector:
        settings["tests"] = _strings(gate.selector.patterns)
    return settings


def entry_text(gate: Gate) -> str:
    lines = [f"{key} = {value}\n" for key, value in ({"title": string(gate.reason)} | settings_of(gate)).items()]
    return f"{heading(gate)}\n{''.join(lines)}"


def heading(gate: Gate) -> str:
    return f"[{'.'.join(map(_key, path_of(gate)))}]"


def path_of(gate: Gate) -> list[str]:
    """Return the path of keys to the TOML table of ``gate``, such as ``[issue]`` or ``[issue, "cases", name]``."""
    return [gate.issue or ""] + ([] if gate.case is None else ["cases", gate.case])


def string(text: str) -> str:
    r"""Quote ``text`` as a TOML string. If possible, use single quotes to avoid escaping backslashes, as in a regex.

    >>> print(string("plain"), string(r"a\.b"), string("it's\t"))
    "plain" 'a\.b' "it's\t"
    """
    if text.isprintable() and "'" not in text and ('"' in text or "\\" in text):
        return f"'{text}'"
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in quoted)


def _strings(texts: Sequence[str]) -> str:
    quoted = list(map(string, texts))
    if len(quoted) == 1:
        return quoted[0]
    line = f"[{', '.join(quoted)}]"
    return line if len(line) <= _LINE_LIMIT else "[\n" + "".join(f"    {text},\n" for text in quoted) + "]"


def _parameters(parameters: Parameters) -> str:
    if parameters.id_parts:
        return _strings(parameters.id_parts)
    return "{ " + ", ".join(f"{_key(name)} = {_strings(values)}" for name, values in parameters.named) + " }"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else string(name)
