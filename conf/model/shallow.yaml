# tiny with half its layers, which learns more in a few minutes on a CPU.
defaults: [tiny, _self_]

layers: 2
