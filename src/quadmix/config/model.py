"""How options are declared, validated and read from YAML.

A group of options is a frozen dataclass whose fields come from `option`. A command's configuration inherits from the
groups that it takes. msgspec checks each value against its annotation, and turns a flag's text into that type.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import reduce, wraps
from operator import or_
from pathlib import Path
from types import UnionType
from typing import (
    Any,
    ClassVar,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    Union,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
)

import msgspec

from quadmix.base.messages import nearest, reason, without_secrets
from quadmix.base.names import Name
from quadmix.errors import QuadmixError

T = TypeVar("T")
Keywords = ParamSpec("Keywords")
Config = TypeVar("Config", bound="Command")


Location = str | os.PathLike[str]  # a path, a URL or a name
Locations = Location | Sequence[Location]
Table = Name  # a location, or a table in memory
Tables = Table | Sequence[Table]
Strings = str | Sequence[str]

EVERYDAY = "Everyday"
TOPICS = (EVERYDAY, "Corpus", "Annotation", "Target", "Search", "Proxies", "Verdict", "Output", "Machines")


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None = None
    choices: Sequence[str] = ()  # letter case does not count
    everyday: bool = False  # listed first
    required: bool = False
    argument: bool = False  # on the command line it has no flag
    short: str | None = None
    parse: Callable[[Any], Any] | None = None  # runs after the type is checked
    checks_type: bool = False  # `parse` does, for a nested value whose errors need words of their own
    is_path: Callable[[str], bool] | None = None  # says which values are saved as absolute paths
    is_command: bool = False  # it is run and may hold secrets, so it is never read from a file or saved


def option(default: T, help: str, metavar: str | None = None, **details: Any) -> T:
    return field(default=default, metadata={"option": Option(help, metavar, **details)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Options:
    """A group of options. `topic` is its heading in the help."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    _topics: ClassVar[dict[Field[Any], str]] = {}

    def __init_subclass__(cls, topic: str = EVERYDAY, kw_only: bool = True) -> None:
        dataclass(frozen=True, kw_only=kw_only, eq=False, repr=False)(cls)
        for entry in fields(cls):
            cls._topics.setdefault(entry, EVERYDAY if entry.metadata["option"].everyday else topic)

    def __post_init__(self) -> None:
        for entry in fields(self):
            if (value := getattr(self, entry.name)) is not entry.default:
                object.__setattr__(self, entry.name, _validated(entry, value))

    @classmethod
    def by_topic(cls) -> dict[str, list[Field[Any]]]:
        declared = [entry for entry in cls._topics if entry in fields(cls)]
        groups = {topic: [entry for entry in declared if cls._topics[entry] == topic] for topic in TOPICS}
        return {topic: entries for topic, entries in groups.items() if entries}


class Command(Options):
    """All options of one command. Its docstring is the command's help."""

    config: Location | None = option(None, "Read options from a YAML file. Flags override it.", "FILE")

    DEFAULTS_FROM: ClassVar[Mapping[str, str]] = {}  # where an option that is not given takes its value from
    given: ClassVar[frozenset[str]] = frozenset()  # set on each instance by `load`

    @classmethod
    def load(cls, keywords: Mapping[str, Any]) -> Self:
        """From keywords, and the file that `config` names. A value of None counts as not given."""
        known = {entry.name for entry in fields(cls)}
        if unknown := sorted(keywords.keys() - known):
            raise QuadmixError(f"There is no option {unknown[0]!r} here.{nearest(unknown[0], known)}")
        saved = _read_yaml(Path(keywords["config"])) if keywords.get("config") else {}
        given = {name: value for name, value in [*saved.items(), *keywords.items()] if value is not None}
        for name in (entry.name for entry in fields(cls) if entry.metadata["option"].is_command):
            if name in given and keywords.get(name) is None:
                raise QuadmixError(
                    f"{keywords['config']} has the key {name}, but a command is never taken from a file. "
                    f"Give {flag(name)} yourself, or remove that line."
                )
        loaded = cls(**{name: value for name, value in given.items() if name in known})
        for entry in fields(cls):
            if (details := entry.metadata["option"]).required and not getattr(loaded, entry.name):
                raise QuadmixError(
                    f"{details.metavar if details.argument else flag(entry.name)} is needed. {details.help}"
                )
        object.__setattr__(loaded, "given", frozenset(given.keys() & known))
        return loaded


def command(
    configuration: Callable[Keywords, Config],
) -> Callable[[Callable[[Config], T]], Callable[Keywords, T]]:
    """Turn a function of a configuration into one that takes its options as keywords, for callers and type checkers."""
    from inspect import signature

    def decorate(function: Callable[[Config], T]) -> Callable[Keywords, T]:
        keywords = signature(configuration).replace(return_annotation=function.__annotations__["return"])

        @wraps(function)
        def call(*arguments: Keywords.args, **options: Keywords.kwargs) -> T:
            named = keywords.bind(*arguments).arguments
            return function(cast("type[Config]", configuration).load(dict(**named, **options)))

        call.__signature__ = keywords  # type: ignore[attr-defined]
        return call

    return decorate


def takes_list(entry: Field[Any]) -> bool:
    return any(get_origin(member) is Sequence for member in get_args(entry.type))


def describe(entry: Field[Any], owner: type[Command]) -> str:
    """An option's help, with its choices and its default."""
    details, default = entry.metadata["option"], entry.default
    text = details.help + (f" One of {', '.join(details.choices)}." if details.choices else "")
    text += " Repeat it for several." * (takes_list(entry) and not details.argument)
    default = owner.DEFAULTS_FROM.get(entry.name, "on" if default is True else default)
    return text if default in (None, MISSING, "", ()) or default is False else f"{text} Default: {default}."


def _validated(entry: Field[Any], value: Any) -> Any:
    details, name = entry.metadata["option"], flag(entry.name)
    if isinstance(value, _protocols(entry.type)):
        return value
    try:
        plain = msgspec.to_builtins(value, enc_hook=_plain, str_keys=True)  # a domain may be named by a number
        if takes_list(entry) and not isinstance(plain, list | tuple | dict | None):
            plain = [plain]
        value = plain if details.checks_type else msgspec.convert(plain, _plain_type(entry.type), strict=False)
    except (msgspec.ValidationError, TypeError, RecursionError) as error:
        shown = without_secrets(repr(value))[:80]
        raise QuadmixError(f"{name} cannot be {shown} ({reason(error)}). {details.help}") from None
    if value is not None and details.choices:
        for chosen in value if isinstance(value, list) else [value]:
            if chosen.lower() not in details.choices:
                raise QuadmixError(f"{chosen!r} is not a choice for {name}. Choose from {', '.join(details.choices)}.")
        value = [chosen.lower() for chosen in value] if isinstance(value, list) else value.lower()
    return details.parse(value) if details.parse and value is not None else value


def _plain(value: Any) -> Any:
    """Objects that a Python caller may give, as the plain values that a file would hold."""
    if hasattr(value, "tolist"):  # NumPy's and pandas's
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterable) else os.fspath(value)


def _plain_type(kind: Any) -> Any:
    """An annotation without the objects that `_plain` has converted."""
    origin, members = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        objects = (os.PathLike[str], *_protocols(kind))
        return reduce(or_, (_plain_type(member) for member in members if member not in objects))
    if origin is Sequence:
        return list[_plain_type(members[0])]  # type: ignore[misc]
    if origin is Mapping:
        return dict[members[0], _plain_type(members[1])]  # type: ignore[misc, valid-type]
    return kind


def _protocols(kind: Any) -> tuple[type, ...]:
    """The kinds of Python object, such as a recipe, that an option takes as they are."""
    return tuple(member for member in get_args(kind) if Protocol in getattr(member, "__bases__", ()))


def _read_yaml(path: Path) -> dict[str, Any]:
    """One file may serve several commands, so a key need only be an option of some command."""
    import yaml

    try:
        # From a stream, an error gives the line's number and not its text, which may hold a password.
        with path.expanduser().open(encoding="utf-8-sig") as file:
            loader = yaml.SafeLoader(file)
            root = loader.get_single_node()
            keys = [key.value for key, _ in root.value] if isinstance(root, yaml.MappingNode) else []  # repeats too
            saved = root and loader.construct_document(root)
    except Exception as error:  # a bad value after a tag, as in `!!bool x`, raises whatever its conversion does
        raise QuadmixError(f"{path} cannot be read as YAML ({' '.join(str(error).split())[:300]}).") from None
    if not isinstance(saved := {} if saved is None else saved, dict):
        raise QuadmixError(f"{path} must have a line for each option, such as `tokens: 30B`.")
    values, known = {}, {entry.name for entry in Options._topics} - {"config"}
    for key in keys:
        name = str(key).strip().lstrip("-").lower().replace("-", "_")
        if name not in known:
            raise QuadmixError(f"{path} has the key {key!r}, which is no option.{nearest(name, known)}")
        if name in values:
            raise QuadmixError(f"{path} gives {name} twice. Give it once, with a list for several values.")
        value = saved.get(key)
        values[name] = list(map(_with_home, value)) if isinstance(value, list) else _with_home(value)
    return values


def _with_home(value: Any) -> Any:
    """A path that starts with `~/`, which a shell would have expanded in a flag."""
    return str(Path(value).expanduser()) if isinstance(value, str) and value.startswith("~/") else value
