"""Groups of processes, and threads within one."""
