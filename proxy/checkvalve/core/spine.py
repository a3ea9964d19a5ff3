"""Released programs build the facts for `decide` from these names. They live in `verdicts`."""

from checkvalve.core.verdicts import Machine, MachineId, Share, Step

__all__ = ["Machine", "MachineId", "Share", "Step"]
