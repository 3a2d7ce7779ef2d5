"""Area and logic delay on the 7 series, estimated by Yosys: ``python -m qiattn_hw.synth``."""

import json
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import attrs
import click

from qiattn.errors import QiattnError
from qiattn.files import write_text
from qiattn.geometry import LANE_COUNTS, LONGEST_ROW, Geometry
from qiattn.progress import progress
from qiattn_hw import tools
from qiattn_hw import verilog as core
from qiattn_hw.engine import verilog as engine

#: The most of each resource that a chip has.
CHIPS = {
    "xc7z010": {"luts": 17_600, "flip_flops": 35_200, "dsps": 80, "bram36": 60},
    "xc7z020": {"luts": 53_200, "flip_flops": 106_400, "dsps": 220, "bram36": 140},
}

# What each cell uses. An inverter is counted as a LUT, although a placer can often absorb it.
_COSTS: dict[str, tuple[str, float]] = {
    **{f"LUT{inputs}": ("luts", 1) for inputs in range(1, 7)},
    **dict.fromkeys(["INV", "SRL16E", "SRLC32E"], ("luts", 1)),
    **dict.fromkeys(["RAM32M", "RAM64M"], ("luts", 4)),
    **dict.fromkeys(["FDRE", "FDSE"], ("flip_flops", 1)),
    **dict.fromkeys(["CARRY4", "MUXF7", "MUXF8", "$scopeinfo"], ("luts", 0)),
    "DSP48E1": ("dsps", 1),
    "RAMB36E1": ("bram36", 1),
    "RAMB18E1": ("bram36", 0.5),
}
# Two processes: within one, `sta` loses the carry chains' timing arcs.
_SYNTHESISE = (
    "read_verilog {top}.v; synth_xilinx -family xc7 -flatten -abc9 -noiopad -noclkbuf -top {top};"
    " stat -tech xilinx; write_json netlist.json"
)
_TIME = (
    "read_json netlist.json; read_verilog -overwrite -lib -specify +/xilinx/cells_sim.v;"
    " hierarchy -top {top}; sta"
)
_TIMEOUT_S = 1200


@attrs.frozen(kw_only=True)
class Estimate:
    """One design. ``logic_ns`` leaves routing out, so it is not a clock period."""

    luts: int
    flip_flops: int
    dsps: int
    bram36: float
    logic_ns: float

    def share_of(self, chip: str) -> float:
        """The share that it takes of the chip's scarcest resource."""
        return max(float(getattr(self, name) / total) for name, total in CHIPS[chip].items())

    def beside(self, other: "Estimate") -> "Estimate":
        """Both designs in one chip."""
        areas = {name: getattr(self, name) + getattr(other, name) for name in CHIPS["xc7z020"]}
        return Estimate(**areas, logic_ns=max(self.logic_ns, other.logic_ns))


def estimate(top: str, verilog: str, folder: Path) -> Estimate:
    """Synthesise a module in ``folder``, which keeps the netlist and both logs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{top}.v").write_text(verilog)
    for name, script in (("synth.log", _SYNTHESISE), ("timing.log", _TIME)):
        command: list[str | Path] = [
            tools.find("yosys").path,
            "-q",
            "-l",
            name,
            "-p",
            script.format(top=top),
        ]
        tools.run(command, cwd=folder, timeout_s=_TIMEOUT_S)

    netlist = json.loads((folder / "netlist.json").read_text())["modules"][top]
    timing = (folder / "timing.log").read_text()
    if hidden := hidden_paths(netlist, timing):
        raise QiattnError(f"the timing analysis cannot see the paths through {', '.join(hidden)}")
    used: Counter[str] = Counter(dict.fromkeys(CHIPS["xc7z020"], 0))
    for cell in netlist["cells"].values():
        if cell["type"] not in _COSTS:
            raise QiattnError(f"the cost of a {cell['type']} cell is not known")
        used.update(dict([_COSTS[cell["type"]]]))
    (picoseconds,) = re.findall(r"Latest arrival time in '\w+' is (\d+)", timing)
    return Estimate(**used, logic_ns=int(picoseconds) / 1000)


def estimate_core(geometry: Geometry, folder: Path) -> Estimate:
    """:func:`estimate`, of the core."""
    return estimate(core.TOP, core.generate(geometry), folder)


def estimate_engine(folder: Path) -> Estimate:
    """:func:`estimate`, of the engine."""
    return estimate(engine.TOP, engine.generate(), folder)


def hidden_paths(netlist: dict[str, Any], timing: str) -> list[str]:
    """The kinds of cell that have no timing arcs and whose output is not registered at once."""
    untimed = set(re.findall(r"Module '(\w+)' has no timing arcs", timing))
    sources, into_logic = {}, set()
    for cell in netlist["cells"].values():
        for port, bits in cell["connections"].items():
            if cell["port_directions"][port] == "output":
                sources.update(dict.fromkeys(bits, cell["type"]))
            elif not _is_register_input(cell, port):
                into_logic.update(bits)
    return sorted({kind for bit, kind in sources.items() if kind in untimed and bit in into_logic})


def _is_register_input(cell: dict[str, Any], port: str) -> bool:
    if cell["type"] == "DSP48E1":
        return bool(int(cell["parameters"].get(f"{port}REG", "0"), 2))
    return cell["type"] in ("FDRE", "FDSE", "SRL16E", "SRLC32E") and port == "D"


@click.command()
@click.option("--lanes", type=int, multiple=True, default=LANE_COUNTS)
@click.option("--max-row", type=int, default=LONGEST_ROW)
@click.option("--softmax-only", is_flag=True)
@click.option("--engine/--no-engine", "with_engine", default=True, help="It takes five minutes.")
@click.option("--folder", type=click.Path(path_type=Path), default=Path("build/synth"))
def main(
    lanes: tuple[int, ...], max_row: int, softmax_only: bool, with_engine: bool, folder: Path
) -> None:
    """Print a table of the core's builds and of the engine, and write it to FOLDER/synth.json."""
    try:
        builds = [Geometry(lanes=n, max_row=max_row, softmax_only=softmax_only) for n in lanes]
        with ProcessPoolExecutor() as pool:
            pending = [pool.submit(estimate_engine, folder / "engine")] if with_engine else []
            pending += [pool.submit(estimate_core, b, folder / f"lanes{b.lanes}") for b in builds]
            results = [each.result() for each in progress(pending, unit="build")]
    except QiattnError as error:
        raise click.ClickException(str(error)) from error

    yosys = tools.find("yosys").version
    cores = dict(zip(builds, results[with_engine:], strict=True))
    click.echo(f"Estimated by Yosys {yosys}, for rows of up to {max_row}; routing is not included.")
    click.echo(
        f"{'lanes':>10}    LUT     FF  DSP  BRAM36  logic ns  lanes/kLUT  " + "  ".join(CHIPS)
    )
    for build, result in cores.items():
        click.echo(_row(f"{build.lanes}", result, f"{1000 * build.lanes / result.luts:.2f}"))
    found = [attrs.asdict(build) | attrs.asdict(result) for build, result in cores.items()]
    report: dict[str, Any] = {"version": 1, "yosys": yosys, "builds": found}
    if with_engine:
        report["engine"] = attrs.asdict(results[0])
        click.echo(_row("engine", results[0]))
        for build in cores.keys() & {Geometry()}:
            click.echo(_row(f"engine + {build.lanes}", results[0].beside(cores[build])))
    write_text(folder / "synth.json", json.dumps(report, indent=2) + "\n")


def _row(name: str, r: Estimate, density: str = "") -> str:
    return (
        f"{name:>10} {r.luts:6} {r.flip_flops:6} {r.dsps:4} {r.bram36:7} {r.logic_ns:9.2f}"
        f" {density:>11}" + "".join(f"{r.share_of(chip):9.0%}" for chip in CHIPS)
    )


if __name__ == "__main__":
    main()
