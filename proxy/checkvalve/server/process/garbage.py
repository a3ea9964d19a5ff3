"""When a server's processes look for cyclic garbage."""

import gc


def start_collecting() -> None:
    """Once a process has started, which it does with the collector off.

    By default it would run every 700 new objects, and so search each open call several times. The
    oldest generation is searched about as often as by default, so large garbage lasts no longer.
    """
    gc.freeze()  # what start-up loaded need not be searched again
    gc.set_threshold(15_000, 1, 1)
    gc.enable()
