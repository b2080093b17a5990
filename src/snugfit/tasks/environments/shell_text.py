"""What every shell of an agent has in common: how it keeps its state, and what the model is shown of a command."""

from typing import Any

from snugfit.tasks.sandbox import MIB, Limits

# A command has `seconds`. The memory and the processes are those of the whole episode.
SHELL_LIMITS = Limits(seconds=120, memory=4096 * MIB, processes=128, output=256 * MIB)
_MOST_SHOWN = 8000  # characters
# This line of bash restores the folder, variables and functions from the file $__state, and saves them there on exit.
KEEP_STATE = (
    'readonly __state; if [ -s "$__state" ]; then unset $(compgen -e); . "$__state"; fi >/dev/null 2>&1; '
    """__save() { { declare -p; export -p; declare -f; printf 'cd %q\\n' "$PWD"; } >|"$__state"; } 2>/dev/null; """
    "trap '{ __save; } 2>/dev/null' EXIT"
)


def mistake_in(arguments: dict[str, Any]) -> str:
    """Return what the model is told if these are not the arguments of `bash`, and otherwise ""."""
    return "" if isinstance(arguments.get("command"), str) else "Error: `bash` needs the text `command`."


def shown(printed: bytes, exit_code: int | None, exceeded: str | None, limits: Limits) -> str:
    """Return the start and the end of a command's output, and then the limit that it exceeded or a status but 0."""
    output = printed.decode(errors="replace").rstrip()
    if len(output) > _MOST_SHOWN:
        output = f"{output[: _MOST_SHOWN // 2]}\n[...]\n{output[-_MOST_SHOWN // 2 :]}"
    if exceeded:
        notice = {
            "time": f"killed after {limits.seconds:g} s",
            "output": f"killed for printing over {limits.output // MIB} MiB",
            "memory": f"all jobs were killed for using over {limits.memory // MIB} MiB of memory",
            "processes": f"all jobs were killed for starting over {limits.processes} processes",
        }[exceeded]
    elif exit_code:
        notice = f"exit status {exit_code}"
    else:
        return output or "[no output]"
    return f"{output}\n[{notice}]" if output else f"[{notice}]"
