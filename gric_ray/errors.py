"""The errors gric-ray raises on purpose. Each message is one line, written for the user."""

import errno
import os


class GricRayError(Exception):
    """Base of every error that the command line prints without a traceback."""


class InputError(GricRayError, ValueError):
    """A path, file, flag or model that cannot be used as given."""


class StorageError(GricRayError):
    """A store that refuses, is full or stays out of reach."""


class TooManyFailuresError(GricRayError):
    """More of a set failed than the job tolerates."""


class AbnormalError(GricRayError):
    """With `fail_if_abnormal`: the job is finished and written, and a checked set is abnormal."""


class BadImageError(GricRayError):
    """One image that cannot be used. It becomes an error row and the job goes on."""


def is_full_disk(error: BaseException) -> bool:
    """By its words, since libraries written in Rust or C++ drop the error's number."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def first_line(error: BaseException | str) -> str:
    """What a library's exception says, short enough for one line of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
