"""Deciding a model, with Yosys and the ABC that comes with it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from qiattn_hw import tools
from qiattn_hw.formal.model import Model
from qiattn_hw.formal.plan import Proof

_SEARCH_CYCLES = 200
_TO_AIGER = (
    "read_rtlil {name}.il; hierarchy -top top; setattr -unset keep; proc; flatten; opt_clean; "
    "memory_collect; memory_map; opt_expr; opt_clean; techmap; opt_clean; dffunmap; "
    "setundef -undriven -anyseq; aigmap; opt_clean; write_aiger -zinit {name}.aig"
)


class Result(NamedTuple):
    """The verdict on one claim or cover."""

    name: str
    verdict: str
    passed: bool


def decide(model: Model, stem: Path, *, proof: Proof, timeout_s: int) -> Iterator[Result]:
    """Prove the claims for all time, and reach the covers. The files are named after ``stem``."""
    yosys = tools.find("yosys").path
    stem.with_suffix(".il").write_text(model.rtlil)
    script = _TO_AIGER.format(name=stem.name)
    tools.run([yosys, "-q", "-p", script], cwd=stem.parent, timeout_s=120)
    outputs = range(len(model.claims) + len(model.covers))

    def abc(log: str, wanted: Sequence[int], commands: str) -> str:
        others = "".join(f"zeropo -N {output}; " for output in outputs if output not in wanted)
        script = f"read {stem.name}.aig; {others}scleanup; {commands}"
        command = [str(yosys.with_name("yosys-abc")), "-c", script]
        printed = tools.run(command, cwd=stem.parent, timeout_s=2 * timeout_s + 30)
        stem.with_suffix(f".{log}.log").write_text(printed)
        return printed

    claims = outputs[: len(model.claims)]
    induction, success = proof.induction, "proved"
    if proof.bound:
        printed = abc("bounded", claims, f"orpos; dc2; bmc3 -F {proof.bound} -T {timeout_s}")
        proved = f"No output asserted in {proof.bound} frames" in printed
        success = f"bounded: holds for {proof.bound} cycles"
    elif induction:
        printed = abc("base", claims, f"bmc3 -F {induction + 1} -T {timeout_s}")
        step = abc("step", claims, f"orpos; ind -F {induction} -T {timeout_s}")
        base_holds = f"No output asserted in {induction + 1} frames" in printed
        proved = base_holds and "Networks are equivalent" in step
    else:
        printed = abc("proof", claims, f"orpos; dc2; pdr -T {timeout_s}")
        proved = "Property proved" in printed
    if not proved:
        # The claims were joined into one, and a failed induction is no run. Find a real failure.
        printed = abc("failure", claims, f"bmc3 -F {_SEARCH_CYCLES} -T {timeout_s}")
    refuted = _first_cycles(printed)
    for output, name in enumerate(model.claims):
        if output in refuted:
            yield Result(name, f"REFUTED in cycle {refuted[output]}", False)
        else:
            yield Result(name, success if proved else "UNDECIDED", proved)

    for output, name in enumerate(model.covers, start=len(claims)):
        printed = abc(f"cover{output}", [output], f"bmc3 -F {_SEARCH_CYCLES} -T {timeout_s}")
        cycle = _first_cycles(printed).get(output)
        verdict = "NOT REACHED" if cycle is None else f"reached in cycle {cycle}"
        yield Result(name, verdict, cycle is not None)


def _first_cycles(printed: str) -> dict[int, int]:
    found = re.findall(r"Output +(\d+) of miter .* was asserted in frame +(\d+)", printed)
    return {int(output): int(cycle) for output, cycle in found}
