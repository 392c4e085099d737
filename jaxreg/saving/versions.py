"""The version of the format, and the steps that bring an earlier file up to it."""

from collections.abc import Callable

from jaxreg.saving.archive import Contents, damaged

FORMAT = "jaxreg"
VERSION = 1
# Each takes the contents of a file of that version, and gives those of the next. Raise `VERSION` and add one whenever a
# class in `classes.py` gains, loses or renames a field, or a field changes its meaning.
MIGRATIONS: dict[int, Callable[[Contents], Contents]] = {}


def stamped(contents: Contents) -> Contents:
    return contents._replace(document={"format": FORMAT, "version": VERSION} | contents.document)


def migrated(contents: Contents) -> Contents:
    match contents.document:
        case {"format": name, "version": int(version)} if name == FORMAT and version >= 1:
            if version > VERSION:
                raise ValueError(
                    f"the file has format {version}, and this release reads up to {VERSION}; upgrade jaxreg"
                )
            for earlier in range(version, VERSION):
                contents = MIGRATIONS[earlier](contents)
            return contents
    raise damaged("it names no version of jaxreg's format")
