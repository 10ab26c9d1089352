"""torchrun's flags that have no counterpart here. They are taken, so that its command lines run as they are."""

from typing import Annotated, Any

import typer

from abreast.cli.options import with_options
from abreast.core.errors import UsageError
from abreast.core.settings import flag

# What abreast does in their place, and the flags.
_IGNORED = {
    "Rank 0 is shown, and every rank is logged.": (
        *("role", "log_dir", "logs_specs", "event_log_handler", "redirects", "tee"),
        *("local_ranks_filter", "duplicate_stdout_filters", "duplicate_stderr_filters"),
    ),
    "Ranks are forked, pinned to their own cores and watched all the time.": (
        "start_method",
        "numa_binding",
        "monitor_interval",
    ),
    "Signals reach every rank, which then has --grace seconds to save.": ("signals_to_handle", "shutdown_timeout"),
}
_SHORT = {"redirects": ("-r",), "tee": ("-t",)}
_REFUSED = {
    "no_python": "ranks are forked from one Python. Name the Python script, or a module with -m.",
    "virtual_local_rank": "each rank sees all of the node's GPUs. Leave it out, and use run.device or LOCAL_RANK.",
}


def _read(given: dict[str, Any]) -> list[str]:
    for name, reason in _REFUSED.items():
        if given[name]:
            raise UsageError(f"{flag(name)} cannot be used: {reason}")
    ignored = {instead: [flag(n) for n in names if given[n] is not None] for instead, names in _IGNORED.items()}
    return [f"Ignoring {', '.join(flags)}. {instead}" for instead, flags in ignored.items() if flags]


def _option(name: str, kind: Any) -> Any:
    return Annotated[kind | None, typer.Option(flag(name), *_SHORT.get(name, ()), hidden=True)]


# Replaces a command's parameter `notices`, which gets what to tell the user. --run-path is how every script is run.
with_torchrun_flags = with_options(
    "notices",
    {name: _option(name, str) for names in _IGNORED.values() for name in names}
    | {name: _option(name, bool) for name in (*_REFUSED, "run_path")},
    _read,
)
