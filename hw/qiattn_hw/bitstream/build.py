"""One build of the overlay: afterwards its folder holds a whole, checked overlay, or none."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs
import filelock

from qiattn.board import design
from qiattn.errors import InputError, MissingToolError, QiattnError
from qiattn_hw.bitstream import boards, handoff, vivado

SCRIPTS = Path(__file__).parents[2] / "vivado"

# The bitstream goes last, so that whenever it is there the others are too.
_PRODUCTS = [f"{design.OVERLAY}.{kind}" for kind in ("json", "hwh", "bit")]
_REPORTS = f"{design.OVERLAY}_*.rpt"
# What Vivado allows in the path of a project.
_PLAIN_PATH = re.compile(r"[\w/.-]+", re.ASCII)


@attrs.frozen(kw_only=True)
class Overlay:
    """A finished build, as ``qiattn.json`` records it. The slacks are Vivado's worst."""

    version: int = 1
    board: str
    vivado: str
    lanes: int
    requested_mhz: float
    clock_mhz: float
    setup_slack_ns: float
    hold_slack_ns: float

    def to_json(self) -> str:
        return json.dumps(attrs.asdict(self), indent=2)


def build(
    folder: Path, *, board: str, mhz: float, timeout_s: float, progress: Callable[[str], None]
) -> Overlay:
    """Build the overlay in ``folder``. An earlier one is removed once the build can start."""
    clock = boards.clock_for(mhz)
    program = vivado.find()
    if not SCRIPTS.is_dir():
        raise MissingToolError("the Tcl is not installed: run `make bitstream` in the checkout")
    folder.mkdir(parents=True, exist_ok=True)
    kept = folder / f"{design.OVERLAY}.vivado"

    with _alone_in(folder):
        with _workspace(kept) as work:
            _remove_products(folder)
            for report in folder.glob(_REPORTS):
                report.unlink()
            progress(f"Verilog, for {board} at {clock.mhz:g} MHz")
            _write_inputs(work, clock)
            log = folder / f"{design.OVERLAY}.log"
            try:
                vivado.run(
                    program, work / "build.tcl", log=log, timeout_s=timeout_s, progress=progress
                )
                if not (work / "result.txt").exists():
                    raise QiattnError(f"Vivado stopped before the end of its script (log: {log})")
                handoff.check(work / f"{design.OVERLAY}.hwh", clock)
            except BaseException:
                _remove_products(work)
                raise
            finally:
                for report in work.glob(_REPORTS):
                    shutil.move(report, folder)

        release, setup, hold = (kept / "result.txt").read_text().split()
        overlay = Overlay(
            board=board,
            vivado=release,
            lanes=design.LANES,
            requested_mhz=mhz,
            clock_mhz=round(clock.mhz, 6),
            setup_slack_ns=float(setup),
            hold_slack_ns=float(hold),
        )
        (kept / _PRODUCTS[0]).write_text(overlay.to_json() + "\n")
        try:
            for name in _PRODUCTS:
                (kept / name).replace(folder / name)
        except BaseException:
            _remove_products(folder)
            raise
        return overlay


def _write_inputs(work: Path, clock: boards.Clock) -> None:
    from qiattn_hw.bitstream import wrapper  # Amaranth: a missing Vivado is reported without it

    sources = wrapper.sources()
    settings = handoff.settings_script(clock, sources)
    for name, text in (sources | {"settings.tcl": settings}).items():
        (work / name).write_text(text)
    for script in SCRIPTS.glob("*.tcl"):
        shutil.copy(script, work)


def _remove_products(folder: Path) -> None:
    for name in reversed(_PRODUCTS):
        (folder / name).unlink(missing_ok=True)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    try:
        held = filelock.FileLock(folder / f"{design.OVERLAY}.lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise QiattnError(f"another build is running in {folder}") from error
    with held:
        yield


@contextmanager
def _workspace(kept: Path) -> Iterator[Path]:
    """An empty folder whose path Vivado accepts. However the build ends, it is then at ``kept``."""
    in_place = _PLAIN_PATH.fullmatch(str(kept.resolve()))
    spare = Path(tempfile.gettempdir()).resolve()
    if not in_place and not _PLAIN_PATH.fullmatch(str(spare)):
        raise InputError(
            f"Vivado cannot work in {kept.parent} or {spare}: set TMPDIR to a folder whose path "
            "has only letters, digits and _ . -"
        )
    if kept.exists():
        shutil.rmtree(kept)
    if in_place:
        kept.mkdir()
        yield kept
        return
    work = Path(tempfile.mkdtemp(prefix="qiattn-", dir=spare))
    try:
        yield work
    finally:
        shutil.move(work, kept)
