"""What Windows and macOS make of file names."""

import re
import unicodedata

WINDOWS_RULE = 'Windows allows no < > : " | ? *, no dot or space at the end, and no name like CON'

_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*\x00-\x1f]|[. ]\Z|\A(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\.|\Z)',
    re.IGNORECASE,
)


def suits_windows(name: str) -> bool:
    return name == ".." or not _NOT_ON_WINDOWS.search(name)


def folded(name: str) -> str:
    """Equal for names that some disks take for one: they ignore case, and how accents are coded."""
    return unicodedata.normalize("NFD", name).casefold()
