"""From what was asked for to finished runs: resolving, the engine, and sweeps on top of it."""
