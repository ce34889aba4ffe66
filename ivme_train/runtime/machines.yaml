# The machines that ivme-train knows. `plan machine=` takes a key, or a file with the same fields.
# A run finds its own GPU here by `name`, which is part of what the driver calls it: the longest wins.
# Memory and dense bf16 rates are the makers' figures. The utilisation is an assumption.
h100: { name: H100, memory_gb: 80, tflops: 989, utilisation: [0.1, 0.35] } # SXM
h100_pcie: { name: H100 PCIe, memory_gb: 80, tflops: 756, utilisation: [0.1, 0.35] }
h100_nvl: { name: H100 NVL, memory_gb: 94, tflops: 835, utilisation: [0.1, 0.35] }
h200: { name: H200, memory_gb: 141, tflops: 989, utilisation: [0.1, 0.35] } # SXM
h200_nvl: { name: H200 NVL, memory_gb: 141, tflops: 835, utilisation: [0.1, 0.35] }
b200: { name: B200, memory_gb: 180, tflops: 2250, utilisation: [0.05, 0.25] }
a100: { name: A100, memory_gb: 40, tflops: 312, utilisation: [0.15, 0.45] }
l40s: { name: L40S, memory_gb: 48, tflops: 362, utilisation: [0.1, 0.35] }
rtx4090: { name: RTX 4090, memory_gb: 24, tflops: 165, utilisation: [0.2, 0.5] }
rtx3090: { name: RTX 3090, memory_gb: 24, tflops: 71, utilisation: [0.2, 0.5] }
m3_max:
  name: M3 Max, 40 GPU cores
  device: mps
  memory_gb: 36 # the share of 48 GB that macOS lets the GPU use
  precision: fp32
  tflops: 14 # Apple publishes no rate, so this is 5,120 ALUs at 1.4 GHz
  utilisation: [0.15, 0.45]
  step_overhead_ms: 20
  compile: false
