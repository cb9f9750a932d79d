"""The command line. It builds a parser from one command's options, calls that command's function and prints the result.

Only the command that runs is imported, so `--help` needs no numerical library.
"""

import argparse
import atexit
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from inspect import getdoc

import quadmix
from quadmix.base.messages import nearest, without_secrets
from quadmix.config.commands import COMMANDS
from quadmix.config.model import EVERYDAY, describe, flag, takes_list
from quadmix.errors import QuadmixError

_SECONDS_TO_STOP = 2


def main() -> None:
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    atexit.register(gc.freeze)  # nor is any worth collecting at exit
    log = logging.getLogger("quadmix")
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        execute(sys.argv[1:])
    except (QuadmixError, OSError) as error:
        sys.exit(without_secrets(f"error: {error}"))
    except MemoryError:
        sys.exit("error: The machine ran out of memory. Run the command again with fewer --workers.")


def execute(words: Sequence[str]) -> None:
    name, keywords = parse(words)
    as_json = keywords.pop("json", False)
    result = getattr(quadmix, COMMANDS[name][0])(**keywords)
    if as_json:
        from quadmix.io.storage import to_json

        print(to_json(result).decode())
    else:
        from quadmix.results.display import print_result

        print_result(result)


def parse(words: Sequence[str]) -> tuple[str, dict[str, object]]:
    """The command's name, and the options that were given. Values stay text, for the configuration to check."""
    name = next((name for name in COMMANDS if name.split() == list(words[: len(name.split())])), None)
    if name is None:
        width = max(map(len, COMMANDS))
        lines = (f"  {name:<{width}}  {str(getdoc(config)).splitlines()[0]}" for name, (_, config) in COMMANDS.items())
        overview = _parser("quadmix", f"{quadmix.__doc__}\n\nCommands:\n" + "\n".join(lines), "COMMAND [OPTIONS]")
        if words and not {"-h", "--help"} & set(words):
            overview.error(f"There is no command {words[0]!r}.{nearest(' '.join(words[:2]), COMMANDS)}")
        overview.print_help()
        overview.exit(0 if words else 2)
    parser, flags = _command_parser(name)
    given, unknown = parser.parse_known_args(_options_first(words[len(name.split()) :], flags))
    if extra := next((without_secrets(word) for word in unknown if word != "--"), None):
        if not extra.startswith("-"):
            parser.error(f"{extra!r} is one argument too many.")
        parser.error(f"There is no option {extra!r}.{nearest(extra.partition('=')[0], flags)}")
    return name, {key: value for key, value in vars(given).items() if value not in (None, [])}


def _options_first(words: Sequence[str], flags: Mapping[str, bool]) -> list[str]:
    """The options, then `--` and the arguments. argparse alone misreads values and arguments that start with a dash."""
    options: list[str] = []
    arguments: list[str] = []
    for word in (rest := iter(words)):
        if options and flags.get(options[-1]) and word not in flags and not word.startswith("--"):
            options[-1:] = [f"{options[-1]}={word}"] if word else [options[-1], word]
        elif word == "--":
            arguments += rest
        else:
            (options if word.startswith("-") else arguments).append(word)
    return [*options, "--", *arguments]


def _command_parser(name: str) -> tuple[argparse.ArgumentParser, dict[str, bool]]:
    """The parser, and whether each of its flags takes a value."""
    config, arguments, flags = COMMANDS[name][1], "", {"--json": False, "-h": False}
    parser = _parser(f"quadmix {name}", str(getdoc(config)), "")
    for topic, entries in config.by_topic().items():
        group = parser.add_argument_group(topic)
        for entry in entries:
            option, text = entry.metadata["option"], describe(entry, config).replace("%", "%%")
            if option.argument:
                group.add_argument(
                    entry.name, nargs="*" if takes_list(entry) else "?", metavar=option.metavar, help=text
                )
                arguments += option.metavar + "..." * takes_list(entry) + " "
                continue
            names = list(filter(None, [option.short, flag(entry.name)]))
            flags |= dict.fromkeys(names, entry.type is not bool)
            if entry.type is bool:
                group.add_argument(*names, action=argparse.BooleanOptionalAction, help=text)
            else:
                action = "append" if takes_list(entry) else "store"
                group.add_argument(*names, action=action, metavar=option.metavar, help=text)
                arguments += f"{names[0]} {option.metavar} " * option.required
        if topic == EVERYDAY:
            group.add_argument("--json", action="store_true", default=None, help="Print one JSON object on stdout.")
            group.add_argument("-h", "--help", action="help", help="Show this help.")
    parser.usage = f"%(prog)s {arguments}[OPTIONS]"
    return parser, flags


def _parser(program: str, description: str, usage: str) -> argparse.ArgumentParser:
    def layout(prog: str) -> argparse.HelpFormatter:
        return argparse.RawDescriptionHelpFormatter(prog, max_help_position=32)

    return argparse.ArgumentParser(
        program, f"%(prog)s {usage}", description, formatter_class=layout, add_help=False, allow_abbrev=False
    )


def _stop(number: int, _: object) -> None:
    """Unwind, which ends the workers and removes partial files. A job that holds this up is safe to cut off."""
    deadline = threading.Timer(_SECONDS_TO_STOP, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()
    with suppress(OSError):  # not `print`, which the signal may have interrupted
        os.write(2, b"\nStopped. Run the same command again to resume.\n")
    sys.exit(128 + number)
