"""The settings: their schema, how they are composed, and when two of them are the same run.

`composer` has Hydra merge the YAML files in conf/ with the user's files and overrides, and checks
the result against the dataclasses in `run`. That gives a `Config`, which may leave choices open as
`auto` or null. `planning` settles those and returns a `RunSpec`, which is what a run saves.
"""
