# Sized from the run's length, the text and the machine. docs/sizing.md has the rule.
defaults: [tiny, _self_]
