"""Searches the project's C++ and CUDA files for what they declare, and for includes of torch's main headers."""

import re
from functools import cached_property

from .._source.files import CPP_SUFFIXES, list_folder
from .._source.project import Project

# Matches an include of ATen/ATen.h or torch/all.h, or of a header that includes one of them. Those two headers stop the
# build if the C++ standard is too old.
INCLUDES_A_MAIN_HEADER = re.compile(rb"""include\s*[<"](?:ATen/ATen|torch/(?:extension|torch|all|script|types))\.h""")
_OPENS_A_NAMESPACE_OF_TORCH = re.compile(rb"(?<!using )\bnamespace\s+(?:at|c10d?|torch|caffe2)\s*(?:\{|::)")


class CppProject:
    def __init__(self, project: Project) -> None:
        self._project = project

    @cached_property
    def _files(self) -> dict[str, bytes]:
        paths = (path for path in list_folder(self._project.root).files if path.suffix in CPP_SUFFIXES)
        return {path.as_posix(): self._project.content(path) for path in paths}

    def has_header(self, header: str) -> bool:
        return any(path.endswith(f"/{header}") for path in self._files)

    def includes_a_main_header(self, suffixes: tuple[str, ...]) -> bool:
        return any(
            path.endswith(suffixes) and INCLUDES_A_MAIN_HEADER.search(text) for path, text in self._files.items()
        )

    @cached_property
    def _declared(self) -> set[bytes]:
        words: set[bytes] = set()
        for text in self._files.values():
            words.update(re.findall(rb"(?:#\s*define|\bstruct|\bclass|\busing)\s+(\w+)\b(?!::)", text))
            words.update(re.findall(rb"\b(?:void|int|bool|inline)\s+(TH\w+)\s*\(", text))
            if _OPENS_A_NAMESPACE_OF_TORCH.search(text):
                words.update(re.findall(rb"(?<![\w:])\w+", text))
        return words

    def may_declare(self, word: str) -> bool:
        """Return whether the project may define `word` itself: in its C++ files, or with a ``-D`` compiler option."""
        return word.encode() in self._declared or bool(self._project.mentioning(f"D{word}"))

    def uses_macro(self, name: str) -> bool:
        mention = re.compile(rb"(?<!define )\b%b\b" % name.encode())
        return any(name.encode() in text and mention.search(text) for text in self._files.values())
