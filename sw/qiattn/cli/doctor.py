"""``qiattn doctor``: a report on this machine and on one backend."""

import json
import shutil
from typing import Any

import attrs
import click

from qiattn.backends import open_backend
from qiattn.cli.options import json_option
from qiattn.errors import DeviceError, QiattnError, needing
from qiattn.progress import progress, say

REPORT_VERSION = 1


@click.command()
@click.argument("backend", default="model")
@json_option
def doctor(backend: str, as_json: bool) -> None:
    """List the tools found, then test and time BACKEND. The report is safe to share.

    In place of a backend, cuda or cuda:N tests and times the GPU's kernels.
    """
    from qiattn.diagnostics.machine import describe_machine, package_versions

    report: dict[str, Any] = {
        "version": REPORT_VERSION,
        "machine": describe_machine(),
        "packages": package_versions(),
        "tools": _tool_versions(),
        "backend": backend.partition("://")[0],
    }
    try:
        report |= _examine(backend)
    finally:  # what was found is most wanted when the backend fails
        say(json.dumps(report) if as_json else _describe(report))
    if not report["self_test"]["passed"]:
        raise DeviceError(f"the {report['backend']} backend gives wrong results")
    if report.get("engine") and not report["engine"]["passed"]:
        raise DeviceError(f"the {report['backend']} backend's engine gives wrong results")


def _tool_versions() -> dict[str, str | None]:
    from qiattn_hw import tools

    versions: dict[str, str | None] = dict.fromkeys(tools.OLDEST)
    for name in versions:
        try:
            versions[name] = tools.find(name).version
        except QiattnError:
            versions[name] = f"older than {tools.OLDEST[name]}" if shutil.which(name) else None
    return versions | {name: shutil.which(name) and "found" for name in ("c++", "vivado")}


def _examine(name: str) -> dict[str, Any]:
    if name.lower().startswith("cuda"):
        with needing("torch", "qiattn doctor cuda"):
            from qiattn.cli import doctor_gpu
        return doctor_gpu.examine(name)

    from qiattn.diagnostics import engine_checks
    from qiattn.diagnostics.selftest import self_test
    from qiattn.diagnostics.speed import SHAPES, time_as_a_model_calls, time_calls

    with (
        open_backend(name) as backend,
        progress(total=2 + len(SHAPES), unit="check") as bar,
    ):
        outcome, timings = self_test(backend), []
        for rows, length in SHAPES:
            bar.update()
            before = backend.counters()
            timing = time_calls(backend.run, rows, min(length, backend.max_row or length))
            after = backend.counters()
            cycles = after.cycles - before.cycles
            rate = (after.elements - before.elements) / cycles if cycles else None
            rates = {"logits_per_s": timing.logits_per_s, "logits_per_cycle": rate}
            timings.append(attrs.asdict(timing) | rates)
            # qiattn project takes a board's link from these. It has no use for a prefill's.
            if backend.recipe is None and not backend.simulated and rows <= 32:
                timings[-1]["paced_s"] = time_as_a_model_calls(backend.run, rows, timing.length)
        bar.update()
        engine = engine_checks.examine(backend) if backend.engine and backend.fixed_point else None
        return {
            "engine": engine and attrs.asdict(engine) | {"passed": engine.passed},
            "simulated": backend.simulated,
            "self_test": attrs.asdict(outcome) | {"passed": outcome.passed},
            "timings": timings,
        }


def _describe(report: dict[str, Any]) -> str:
    found = report["machine"] | report["packages"] | report["tools"]
    lines = [f"{name:13}{version}" for name, version in found.items() if version]
    if absent := [name for name, version in found.items() if not version]:
        lines.append(f"{'not found':13}{', '.join(absent)}")
    if "gpu" in report:
        from qiattn.cli import doctor_gpu

        lines += doctor_gpu.describe(report)
    elif test := report.get("self_test"):
        lines += [
            f"\nSelf-test of the {report['backend']} backend: "
            + ("passed" if test["passed"] else "FAILED"),
            f"  {test['rows']} rows, {test['amplified']} of them amplified",
            f"  worst distance from the reference: {test['worst_distance']:.1e}",
        ]
        if test["differing"] is not None:
            lines.append(f"  rows unlike the fixed-point model in any bit: {test['differing']}")
        lines += [
            "\nMeasured on a simulator: only the logits/cycle are the hardware's"
            if report["simulated"]
            else "\nMeasured",
            "  rows x length   median ms    p99 ms   M logits/s   logits/cycle",
            *map(_timing_line, report["timings"]),
        ]
        if report["engine"]:
            lines += _engine_lines(report["engine"], simulated=report["simulated"])
    return "\n".join(lines)


def _engine_lines(engine: dict[str, Any], *, simulated: bool) -> list[str]:
    lines = [
        "\nSelf-test of its engine: " + ("passed" if engine["passed"] else "FAILED"),
        f"  {engine['steps']} steps; worst error from the reference: {engine['worst_error']:.1%}",
    ]
    if engine["differing"] is not None:
        lines.append(f"  steps unlike the fixed-point model in any bit: {engine['differing']}")
    lines += [
        "\nOne layer's step, of SmolLM2-135M's shape, on generated heads. "
        + ("Only the last three columns are the hardware's" if simulated else "Measured"),
        "    tokens   median ms   fetched      cycles   bytes/cycle",
    ]
    for timing in engine["timings"]:
        cycles = timing["cycles"]
        rate = f"{timing['bytes_read'] / cycles:.1f}" if cycles else "-"
        lines.append(
            f"  {timing['tokens']:8} {1e3 * timing['median_s']:11.3f} {timing['fetched']:9.0%}"
            f" {cycles or '-':>11} {rate:>13}"
        )
    return lines


def _timing_line(timing: dict[str, Any]) -> str:
    shape, rate = f"{timing['rows']} x {timing['length']}", timing["logits_per_cycle"]
    return (
        f"  {shape:>13} {1e3 * timing['median_s']:11.3f} {1e3 * timing['p99_s']:9.3f}"
        f" {timing['logits_per_s'] / 1e6:12.2f} {f'{rate:.2f}' if rate else '-':>14}"
    )
