"""Forbid the Linux system calls that reach outside the sandbox, with a seccomp filter.

Landlock guards the contents of files. Depending on the kernel's version, it leaves open sockets, signals, the modes of
files and shared memory. The filter refuses such calls, or passes them on to gatekeeper.py.
"""

import os
from contextlib import suppress
from errno import EACCES, ENOSYS, ENOTSUP, EPERM

from seccompy import ArgCmp, CmpOp, Filter, FilterFlag, syscall_nr
from seccompy.notify import Listener

_AF_UNIX, _SOCK_STREAM, _SOCK_SEQPACKET = 1, 1, 5
_F_SETOWN, _F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 8, 15, 0x8901, 0x8902
_SIGURG = 23  # Go interrupts its own threads with it, and other programs ignore it.
_X32 = 0x40000000  # On x86, each call has a second number, with this bit set.
_SHARED = ("shmget", "shmat", "shmctl", "msgget", "msgsnd", "msgrcv", "msgctl", "semget", "semop", "semtimedop")
_SHARED += ("semctl", "mq_open", "mq_unlink", "keyctl", "add_key", "request_key", "syslog")  # type: ignore[assignment]
_MODES_AND_TIMES = ("chmod", "fchmod", "fchmodat", "fchmodat2", "utimensat")
_OWNERS = ("chown", "lchown", "fchown", "fchownat")
_ATTRIBUTES = ("setxattr", "lsetxattr", "fsetxattr", "setxattrat", "file_setattr")
_ATTRIBUTES += ("removexattr", "lremovexattr", "fremovexattr", "removexattrat")  # type: ignore[assignment]


class _Rules:
    """Collects the rules of one filter. The first rule that matches a call decides it."""

    def __init__(self, flags: FilterFlag = FilterFlag.NONE) -> None:
        self._filter = Filter(flags=flags)
        self._guarded: set[int] = set()

    def allow(self, name: str, *conditions: ArgCmp) -> None:
        self._filter.allow(name, args=conditions)

    def refuse(self, names: tuple[str, ...], error: int, *conditions: ArgCmp) -> None:
        """Make these calls fail with `error`. With an error of 0 they do nothing, and seem to succeed."""
        for number in self._numbers(names):
            self._filter.errno(number, error, args=conditions)

    def pass_on(self, names: tuple[str, ...]) -> None:
        for number in self._numbers(names):
            self._filter.notify(number)

    def _numbers(self, names: tuple[str, ...]) -> list[int]:
        numbers = []
        for name in names:
            with suppress(ValueError):  # ARM lacks the older calls.
                numbers.append(syscall_nr(name))
        self._guarded.update(numbers)
        return numbers

    def apply(self) -> Listener | None:
        if os.uname().machine == "x86_64":
            for number in (*self._guarded, *range(512, 548)):
                self._filter.errno(number | _X32, ENOSYS)
        return self._filter.load()


def forbid_sockets() -> None:
    rules = _Rules()
    _refuse_sockets(rules)
    rules.apply()


def forbid_what_landlock_allows(*, guards_signals: bool) -> Listener:
    """Apply the filter, and return the listener that receives the calls which it passes on.

    `guards_signals` says whether Landlock keeps signals inside the sandbox, which it does since Linux 6.12.
    """
    rules = _Rules(FilterFlag.NEW_LISTENER)
    _refuse_sockets(rules)
    rules.refuse(_SHARED, EPERM)
    rules.refuse(("prlimit64",), EPERM, ArgCmp(0, CmpOp.NE, 0))  # A limit on another process could end it.
    _refuse_changes_to_files(rules)
    if not guards_signals:
        _refuse_signals(rules)
    listener = rules.apply()
    assert listener
    return listener


def _refuse_sockets(rules: _Rules) -> None:
    # Runtimes and CUDA need local sockets. These two types can reach another program only through `connect`.
    for name in ("socket", "socketpair"):
        for kind in (_SOCK_STREAM, _SOCK_SEQPACKET):
            rules.allow(name, _is(0, _AF_UNIX), _is(1, kind, mask=0xF))
    rules.refuse(("socket", "socketpair", "connect"), EACCES)
    rules.refuse(("io_uring_setup",), ENOSYS)  # Its requests would bypass this filter.


def _refuse_changes_to_files(rules: _Rules) -> None:
    rules.pass_on(_MODES_AND_TIMES)
    rules.refuse(("utime", "utimes", "futimesat"), ENOSYS)  # `utimensat` has replaced these.
    rules.refuse(_OWNERS, 0)  # Copying or unpacking a file as root sets its owner, and must not fail.
    rules.refuse(_ATTRIBUTES, ENOTSUP)
    # Before Linux 6.2, Landlock lets a file be emptied by its name, or by opening it without the right to write.
    rules.refuse(("truncate",), EACCES)
    rules.refuse(("openat2",), ENOSYS)
    for name, position in (("open", 1), ("openat", 2)):
        for mode in (os.O_RDONLY, os.O_ACCMODE):
            rules.refuse((name,), EACCES, _is(position, os.O_TRUNC | mode, mask=os.O_TRUNC | os.O_ACCMODE))


def _refuse_signals(rules: _Rules) -> None:
    for name, signal_position in (("kill", 1), ("tgkill", 2)):
        for harmless in (0, _SIGURG):
            rules.allow(name, _is(signal_position, harmless))
    rules.pass_on(("kill", "tgkill"))
    rules.refuse(("tkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_send_signal"), EPERM)
    # The owner of a descriptor is sent a signal when there is something to read.
    for name, requests in (("fcntl", (_F_SETOWN, _F_SETOWN_EX)), ("ioctl", (_FIOSETOWN, _SIOCSPGRP))):
        for request in requests:
            rules.refuse((name,), EPERM, _is(1, request))


def _is(position: int, value: int, mask: int = 0xFFFFFFFF) -> ArgCmp:
    """Match an argument of the type int. The kernel ignores its upper 32 bits, so a filter must too."""
    return ArgCmp(position, CmpOp.MASKED_EQ, value, mask)
