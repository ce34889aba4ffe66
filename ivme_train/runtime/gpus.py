"""What the makers publish about their GPUs."""

from __future__ import annotations

# Dense bf16 rates, in TFLOP/s. The first name that matches counts.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def peak_flops(hardware_name: str) -> float | None:
    return next((1e12 * rate for name, rate in PEAKS.items() if name in hardware_name), None)
