"""From KEY=VALUE overrides and YAML files to a `Config`, through Hydra."""
