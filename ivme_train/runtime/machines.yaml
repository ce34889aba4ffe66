# Machines that ivme-train plan knows by name. A file of your own has the fields of one of them.
# Memory and dense peak rates are the makers' figures. The utilisation is an assumption.
h100: { name: H100 SXM, memory_gb: 80, tflops: 989, utilisation: [0.1, 0.35] }
a100: { name: A100 40 GB, memory_gb: 40, tflops: 312, utilisation: [0.15, 0.45] }
rtx4090: { name: RTX 4090, memory_gb: 24, tflops: 165, utilisation: [0.2, 0.5] }
m3_max:
  name: M3 Max, 40 GPU cores
  device: mps
  memory_gb: 36 # the share of 48 GB that macOS lets the GPU use
  precision: fp32
  tflops: 14 # Apple publishes no rate, so this is 5,120 ALUs at 1.4 GHz
  utilisation: [0.15, 0.45]
  step_overhead_ms: 20
  compile: false
