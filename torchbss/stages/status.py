"""What was unusual about an item or a stream."""

from enum import IntFlag

from torch import Tensor


class Status(IntFlag):
    """What was unusual about an item. Decode an entry of `Fit.status` by `Status(int(entry))`."""

    OK = 0
    NONFINITE = 1  # the input holds NaN or infinity; the output and the filters are NaN
    SILENT = 2  # the input is all zeros or has no frames; so is the output
    TOO_SHORT = 4  # under two frames a microphone; the reference microphone is returned
    DIVERGED = 8  # the iteration left the finite numbers; the reference microphone is returned
    DEAD_CHANNEL = 16  # a channel 50 dB under the others was left out
    DEAD_REFERENCE = 32  # the reference was left out, so the first good channel took its place
    DEPENDENT_CHANNEL = 64  # a channel only repeats others and was left out
    NOT_CONVERGED = 128  # `tol` was given and not reached
    BROKEN_CHANNEL = 256  # a channel that crackles, clicks or drops out was left out
    ONE_CHANNEL = 512  # only one usable channel was left, so there is no spatial filter
    CLEARER_REFERENCE = 1024  # another microphone hears a source far better, and is its reference
    PROCESSED_CHANNEL = 2048  # a device's own mix of the other channels was left out
    NO_SPEECH = 4096  # the speech prior heard none; the reference microphone is returned
    SEVERAL_TALKERS = 8192  # several talk at once and there is no cue; the loudest was kept
    CLOCKS_ALIGNED = 16384  # channels of other devices were moved to the reference's clock
    UNALIGNED_CHANNEL = 32768  # a device that could not be aligned was left out
    WRONG_SOURCE = 65536  # the filter removed the speech; the reference microphone is returned

    def where(self, condition: Tensor) -> Tensor:
        """A status that has this flag for the items where `condition` holds."""
        return condition * int(self)

    def is_set(self, status: Tensor) -> Tensor:
        """Per item, whether `status` has this flag, or any of these flags."""
        return (status & int(self)) != 0


QUIET = Status.SILENT | Status.NO_SPEECH  # the status of nothing at all


def joined[Flags: (Status, Tensor)](first: Flags, then: Flags) -> Flags:
    """The status of two stretches together: the flags of either, but silence only of both."""
    return ((first ^ QUIET) | (then ^ QUIET)) ^ QUIET
