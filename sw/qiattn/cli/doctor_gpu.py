"""``qiattn doctor cuda``: checks each GPU kernel, and times it beside torch's."""

from functools import partial
from itertools import product
from typing import Any

import torch

from qiattn.diagnostics import kernel_checks as checks
from qiattn.diagnostics import kernel_speed as speed
from qiattn.diagnostics.search_checks import search_cases, search_error
from qiattn.errors import DeviceError, first_line
from qiattn.progress import progress
from qiattn.testbed.shapes import SHAPES
from qiattn.torch.devices import checked_device, gpu_name
from qiattn.torch.kernels.devices import why_no_gpu_kernels

_SOFTMAX_WIDTHS = (100, 1024, 5001)


def examine(name: str) -> dict[str, Any]:
    """The GPU's part of the report. Kernels that fail their checks are not timed."""
    device = checked_device(name)
    if reason := why_no_gpu_kernels(device):
        raise DeviceError(f"{name} gets torch's slower operations, and no kernels: {reason}")
    with torch.cuda.device_of(like := torch.empty(0, dtype=torch.float16, device=device)):
        found = _check(device)
        passed = all(each["passed"] for each in found)
        timings = _time(like) if passed else []
    return {
        "gpu": gpu_name(device),
        "self_test": {"passed": passed, "checks": found},
        "kernel_timings": timings,
    }


def describe(report: dict[str, Any]) -> list[str]:
    """As Markdown, to paste into a report."""
    found = report["self_test"]["checks"]
    failed = [each for each in found if not each["passed"]]
    lines = [
        f"\n{report['gpu']}: {len(found) - len(failed)} of {len(found)} checks against the "
        "float64 reference passed",
        *(f"- FAILED {each['name']}: {each['outcome']}" for each in failed),
    ]
    if report["kernel_timings"]:
        lines += [
            "\nMeasured in float16 on generated heads, half of which amplify\n",
            "| Kernel | Shape | Context | Batch | µs | torch's µs | Ratio | GB/s | Fetched |",
            "|---|---|---|---|---|---|---|---|---|",
            *map(_timing_line, report["kernel_timings"]),
        ]
    return lines


def head_shape(name: str) -> speed.HeadShape:
    """That of one of the paper's models."""
    model = SHAPES[name]
    return speed.HeadShape(model.heads, model.key_heads, model.width // model.heads)


def _check(device: torch.device) -> list[dict[str, Any]]:
    errors = {
        f"attention {case}": partial(checks.attention_error, case, device)
        for case in checks.attention_cases()
    } | {
        f"softmax width={width} {dtype}": partial(checks.softmax_error, width, dtype, device)
        for width, dtype in product(_SOFTMAX_WIDTHS, checks.TOLERANCES)
    }
    errors |= {f"search {case}": partial(search_error, case, device) for case in search_cases()}
    found = []
    for name, error in progress(errors.items(), unit="check"):
        try:
            share = error()
            passed, outcome = share <= 1, f"{share:.2f} of the allowed error"
        except Exception as failure:  # whatever a compiler or a driver raises belongs in the report
            passed, outcome = False, first_line(failure)
        found.append({"name": name, "passed": passed, "outcome": outcome})
    return found


def _time(like: torch.Tensor) -> list[dict[str, Any]]:
    timings = []
    for name, context in progress(list(product(SHAPES, speed.CONTEXTS)), unit="shape"):
        shape = head_shape(name)
        timings += [{"shape": name} | t._asdict() for t in speed.time_kernels(shape, context, like)]
    return timings


def _timing_line(timing: dict[str, Any]) -> str:
    ours, theirs, size = timing["seconds"], timing["torch_seconds"], timing["cache_bytes"]
    cells = [timing[name] for name in ("kernel", "shape", "context", "batch")]
    cells += [f"{1e6 * ours:,.1f}", f"{1e6 * theirs:,.1f}", f"{ours / theirs:.2f}"]
    fetched = timing["fetched_share"]
    cells += [f"{size / ours / 1e9:,.0f}" if size and not fetched else ""]
    cells += [f"{fetched:.0%}" if fetched else ""]
    return f"| {' | '.join(map(str, cells))} |"
