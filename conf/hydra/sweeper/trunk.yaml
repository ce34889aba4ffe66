# Trains the steps that jobs share only once. hydra/sweeper=basic selects Hydra's own.
_target_: ivme_train.sweeps.launcher.TrunkSweeper
params: null # a sweep written in a config file, such as {lr: "0.01,0.02"}
