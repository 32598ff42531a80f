def thread_counters() -> tuple[float, float, float, int, int]:
    """The monotonic clock, and then this thread's totals, all read without the GIL.

    The totals are the seconds running, the seconds waiting for a core (or 0 if the kernel does not
    report them), the number of sleeps, and the blocks read from disks.
    """
