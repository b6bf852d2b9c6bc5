"""File names: what they say of a file, and what Windows and macOS make of them."""

import re
import unicodedata

SAFETENSORS_SUFFIXES = (".safetensors", ".sft")
WINDOWS_RULE = 'Windows allows no < > : " | ? *, no dot or space at the end, and no name like CON'

_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*\x00-\x1f]|[. ]\Z|\A(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\.|\Z)',
    re.IGNORECASE,
)


def is_safetensors(path: object) -> bool:
    return str(path).lower().endswith(SAFETENSORS_SUFFIXES)


def is_printable(text: str) -> bool:
    """Like `str.isprintable`, but wide and no-break spaces and joiners are ordinary in names."""
    return text.isprintable() or all(
        c.isprintable() or unicodedata.category(c) == "Zs" or c in "\u200c\u200d" for c in text
    )


def suits_windows(name: str) -> bool:
    return name == ".." or not _NOT_ON_WINDOWS.search(name)


def folded(name: str) -> str:
    """Equal for names that some disks take for one: they ignore case, and how accents are coded."""
    return unicodedata.normalize("NFD", name).casefold()
