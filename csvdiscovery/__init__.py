"""Reads a Jetson's CSV lists and finds what they name under a root folder."""

from csvdiscovery.errors import CannotLookError
from csvdiscovery.find import DEFAULT_FOLDER, Discovery, Found, discover, list_files
from csvdiscovery.lists import Entry, Problem, parse
from csvdiscovery.root import Hop, Root

__all__ = [
    "DEFAULT_FOLDER",
    "CannotLookError",
    "Discovery",
    "Entry",
    "Found",
    "Hop",
    "Problem",
    "Root",
    "discover",
    "list_files",
    "parse",
]
