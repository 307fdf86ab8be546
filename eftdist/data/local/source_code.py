"""Tells a tree of source code from a data set that comes with a script or two."""

from pathlib import PurePath

from eftdist.data.local.files import LocalFile

# Only known kinds are read, since a tree also holds keys, logs and generated files.
_SUFFIX_LIST = """
adoc asm bash c cc cjs clj cmake cpp cs css cu cuh cxx dart el erl ex exs f90 go gradle h hpp hs htm html java jl js
jsx kt lean lisp lua m mjs ml nim php pl proto ps1 py pyi pyx r rb rs rst s scala scm scss sh sol sql sv svelte
swift tex toml ts tsx v vhd vue yaml yml zig zsh
"""
_SUFFIXES = frozenset(_SUFFIX_LIST.split())
_NAMES = ("Makefile", "Dockerfile")
_GENERATED = (".min.js", ".min.css", "-lock.yaml")
_MANY_FILES = 20
_SNIFFED_BYTES = 8192


def is_source_code(name: PurePath) -> bool:
    if name.name.endswith(_GENERATED):
        return False
    return name.suffix[1:].lower() in _SUFFIXES or name.name in _NAMES


def is_binary(file: LocalFile) -> bool:
    """A suffix can mislead: `.ts` is also a video stream."""
    return b"\0" in file.head(_SNIFFED_BYTES)


def is_tree_of_code(code: list[LocalFile], data: list[LocalFile]) -> bool:
    code_bytes = sum(file.size for file in code)
    data_bytes = sum(file.size for file in data)
    if len(code) >= _MANY_FILES:  # a repository may have a few large fixtures, or many small ones
        return len(code) > len(data) or code_bytes > data_bytes
    return len(code) > len(data) and data_bytes < 10 * code_bytes
