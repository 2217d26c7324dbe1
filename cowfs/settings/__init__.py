"""Settings live in the store, out of the agent's way.

`config.toml` holds those of the whole store, and `settings/<workspace>.toml` overrides them.
Each module of this package is one TOML table, and defines it as `Section`.
"""

import pkgutil
import tomllib
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from cowfs.errors import Invalid
from cowfs_store import disk

MAX_FILE = 1 << 20


class Base(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Check values in `__post_init__`, raising `Invalid` or `ValueError`."""


S = TypeVar("S", bound=Base)


def sections() -> dict[str, type[Base]]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: import_module(f"{__name__}.{name}").Section for name in names}


def file_of(store: Path, workspace: str | None) -> Path:
    return store / "settings" / f"{workspace}.toml" if workspace else store / "config.toml"


def load(store: Path, workspace: str | None, section: type[S]) -> S:
    name = section.__module__.rpartition(".")[2]
    values: dict[str, Any] = {}
    for path in dict.fromkeys((file_of(store, None), file_of(store, workspace))):
        table = _parse(path).get(name, {})
        _checked(table, section, f"[{name}] in {path}")
        values |= table
    return _checked(values, section, f"[{name}]")


def everything(store: Path, workspace: str | None) -> dict[str, Any]:
    """Every setting in force, by its dotted key."""
    known = sections()
    for path in file_of(store, None), file_of(store, workspace):
        if unknown := sorted(_parse(path).keys() - known.keys()):
            raise Invalid(
                f"{path} has no use for {unknown[0]!r}.", hint=f"The tables are {', '.join(known)}."
            )
    return {
        f"{name}.{key}": value
        for name, section in known.items()
        for key, value in msgspec.to_builtins(load(store, workspace, section)).items()
    }


def get(store: Path, workspace: str | None, key: str) -> Any:
    _section_of(key)
    return everything(store, workspace)[key]


def put(store: Path, workspace: str | None, key: str, value: Any) -> None:
    """Set a key, or unset it with None. Text is read as TOML where the key wants no string."""
    import tomlkit

    name, _, field = key.partition(".")
    section, path = _section_of(key), file_of(store, workspace)
    if isinstance(value, str) and not _takes_text(section, field):
        try:
            value = tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError:
            raise Invalid(
                f"{value!r} is not a value for {key}.",
                hint='Write it as in TOML: true, 20 or ["a", "b"].',
            ) from None
    _parse(path)
    document = tomlkit.parse(_text(path))
    if value is None:
        document.get(name, {}).pop(field, None)
    else:
        _checked({field: value}, section, key)
        document.setdefault(name, tomlkit.table())[field] = value
    with disk.explained("save the settings"):
        disk.make_folder(path.parent)
        disk.replace(path, tomlkit.dumps(document).encode(errors="backslashreplace"))


def _takes_text(section: type[Base], field: str) -> bool:
    wanted = next(f.type for f in msgspec.structs.fields(section) if f.encode_name == field)
    return wanted in (str, str | None)


def _section_of(key: str) -> type[Base]:
    name, _, field = key.partition(".")
    section = sections().get(name)
    if section is None or field not in section.__struct_encode_fields__:
        raise Invalid(f"There is no setting {key!r}.", hint="`cowfs config get` lists them all.")
    return section


def _checked(values: object, section: type[S], place: str) -> S:
    try:
        return msgspec.convert(values, section)
    except Invalid as error:
        raise Invalid(f"{place}: {error}", error.hint) from None
    except msgspec.ValidationError as error:
        raise Invalid(f"{place}: {error}.", hint="Correct or remove that value.") from None


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE:
            raise Invalid(f"{path} is larger than {MAX_FILE} bytes.", hint="Shorten it.")
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not UTF-8 text.", hint="Save it as UTF-8.") from None


def _parse(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{path} is not valid TOML: {error}.", hint="Correct that line.") from None
