"""Have the kernel confine this process and all that it starts, where bubblewrap does not. This cannot be undone."""
# pathlib is slow to import.
# ruff: noqa: PTH102, PTH110, PTH112, PTH116, PTH123

import os
import stat
import sys

from gatekeeper import Gate

_NEW_USERS_AND_MOUNTS = 0x10000000 | 0x20000
_CAPABILITIES_VERSION_3, _PR_SET_DUMPABLE = 0x20080522, 4
_SEATBELT_RULES = (
    "(allow file-read-metadata)",  # Following a link, such as /var, needs this.
    "(allow ipc-posix-sem)",
    '(deny sysctl-read (sysctl-name-prefix "kern.procargs"))',  # This holds other programs' environments.
    "(deny mach-lookup)",
    '(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))',
)


def confine(confinement: dict | None, scratch: str, gate: Gate) -> None:
    """Apply `confinement`, which comes from `Isolation.confinement`. The folder `scratch` stays writable."""
    if confinement is None:
        return gate.hand_over(None)
    own_path = list(sys.path)
    sys.path += confinement["libraries"]
    readable = list(filter(os.path.exists, confinement.get("readable", [])))
    writable = list(filter(os.path.exists, [scratch, *confinement.get("writable", [])]))
    if confinement["way"] == "landlock":
        _landlock(readable, confinement["hidden"], writable, gate)
    elif confinement["way"] == "seatbelt":
        gate.hand_over(None)
        _seatbelt(readable, confinement["hidden"], writable)
    else:
        from system_calls import forbid_sockets

        gate.hand_over(None)
        forbid_sockets()
    sys.path[:] = own_path


def mount_overlay(scratch: str) -> None:
    """Make the folder `scratch` show its subfolder `lower`, which cannot be reached or changed afterwards.

    Bubblewrap can mount an overlay itself only since 0.11, and cannot bound its size.
    """
    import ctypes

    library, user, group = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()
    if library.unshare(_NEW_USERS_AND_MOUNTS):
        raise OSError(ctypes.get_errno(), "A user namespace cannot be made")
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    os.mkdir(f"{scratch}/upper")
    os.mkdir(f"{scratch}/work")
    options = f"lowerdir={scratch}/lower,upperdir={scratch}/upper,workdir={scratch}/work,userxattr"
    if library.mount(b"overlay", scratch.encode(), b"overlay", 0, options.encode()):
        raise OSError(ctypes.get_errno(), "An overlay cannot be mounted")
    os.chdir(scratch)
    _drop_capabilities()


def _landlock(readable: list[str], hidden: list[str], writable: list[str], gate: Gate) -> None:
    import ctypes

    from landlockpy import AccessFS, Ruleset, Scope
    from system_calls import forbid_what_landlock_allows

    read = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
    of_files = AccessFS.READ_FILE | AccessFS.EXECUTE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
    with Ruleset(scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET) as rules:
        write = rules.handled_fs & ~(AccessFS.MAKE_BLOCK | AccessFS.MAKE_CHAR)
        # Programs open their streams as /dev/stdin and the like, and CUDA names its threads in /proc/self/task.
        own = ["/proc/self/fd/0", "/proc/self/fd/1", "/proc/self/fd/2", "/proc/self/task"]
        own = [path for path in own if not stat.S_ISFIFO(os.stat(path).st_mode)]  # Landlock does not guard pipes.
        whole, listed = _around(readable, hidden)
        for paths, rights in (([*whole, "/proc/self"], read), (listed, AccessFS.READ_DIR), ([*writable, *own], write)):
            for path in paths:
                rules.allow_path(path, rights if os.path.isdir(path) else rights & of_files)
        with forbid_what_landlock_allows(guards_signals=bool(rules.scoped & Scope.SIGNAL)) as listener:
            gate.hand_over(listener.fileno())
        rules.restrict()
    _drop_capabilities()
    # The gatekeeper reads paths from this process's memory. Landlock itself keeps the answer out of it.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)


def _around(paths: list[str], hidden: list[str]) -> tuple[list[str], list[str]]:
    """Return the parts of `paths` that hold nothing `hidden`, and the folders that do. Landlock can only allow."""
    whole, above, waiting = [], [], list(paths)
    for path in waiting:
        if any(one.startswith(f"{path}/") for one in hidden):
            above.append(path)
            waiting += [entry.path for entry in os.scandir(path) if os.path.exists(entry.path)]
        elif path not in hidden:
            whole.append(path)
    return whole, above


def _drop_capabilities() -> None:
    """Give up root's powers, such as loading a kernel module. Containers and notebooks usually run as root."""
    import ctypes

    header, none = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    if ctypes.CDLL(None, use_errno=True).capset(header, none):
        raise OSError(ctypes.get_errno(), "Root's capabilities cannot be dropped")


def _seatbelt(readable: list[str], hidden: list[str], writable: list[str]) -> None:
    import json

    from nono_py import AccessMode, CapabilitySet, apply

    allowed = CapabilitySet()
    for paths, mode in ((readable, AccessMode.READ), ([*writable, "/dev/fd"], AccessMode.READ_WRITE)):
        for path in paths:
            (allowed.allow_path if os.path.isdir(path) else allowed.allow_file)(path, mode)
    quoted = [json.dumps(os.path.realpath(path), ensure_ascii=False) for path in hidden]
    for rule in [*_SEATBELT_RULES, *(f"(deny file-read-data (subpath {path}))" for path in quoted)]:
        allowed.platform_rule(rule)
    allowed.block_network()
    apply(allowed)
