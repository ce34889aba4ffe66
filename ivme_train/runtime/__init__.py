"""The machine and the process: devices, threads, ranks and signals."""
