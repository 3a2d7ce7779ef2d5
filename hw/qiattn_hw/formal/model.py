"""One proof's view of the core, as a circuit whose outputs say what has happened."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from amaranth import Cat, ClockDomain, Module, Signal, Value
from amaranth.back import rtlil
from amaranth.hdl import Fragment
from amaranth.lib import wiring

from qiattn.errors import QiattnError
from qiattn_hw.core import Core
from qiattn_hw.flow.checks import Formal
from qiattn_hw.formal.claims import Claims
from qiattn_hw.formal.plan import PROOFS, SIZES, Proof

# These only join other blocks, and are in every proof.
_WIRING = ("core", "datapath")


class Model(NamedTuple):
    """A circuit with an output for each of ``claims``, high if it fails, then for each cover."""

    rtlil: str
    claims: list[str]
    covers: list[str]


def build(proof: Proof) -> Model:
    """The core without the blocks that ``proof`` leaves out, whose outputs become inputs."""
    platform, m = Formal(), Module()
    m.domains.sync = sync = ClockDomain()
    m.submodules.core = core = Fragment.get(Core(sizes=SIZES), platform)
    fragments = dict(_blocks("core", core))
    blocks = {name: _component(fragment) for name, fragment in fragments.items()}
    watch = Claims(m, blocks)
    claims = watch.claims | dict(_checks(fragments, platform))
    provers = _provers(claims)

    free = _members(blocks["core"], wiring.In)
    left_out = [name for name in fragments if name not in (*_WIRING, *proof.keeps)]
    removed = [fragments[name] for name in left_out]
    for parent in fragments.values():
        parent.subfragments = [child for child in parent.subfragments if child[0] not in removed]
    for name in left_out:
        free += _members(blocks[name], wiring.Out)

    place = PROOFS.index(proof)
    assumed = _matching(claims, proof.assumes)
    given = watch.given.values() if {"control", "intake"} & {*proof.keeps} else ()
    now = Cat(*given, *(claims[n] for n in assumed if provers[n] < place)).all()
    afterwards = Cat(claims[name] for name in assumed if provers[name] > place).all()
    # A run that broke an assumption is void. Holding it in reset leaves fewer states to search.
    reset, void = Signal(), Signal(reset_less=True)
    m.d.comb += sync.rst.eq(reset | void)
    m.d.sync += void.eq(void | ~now | ~afterwards)

    proved, covers = _matching(claims, proof.proves), _matching(watch.covers, proof.covers)
    events = [~claims[name] for name in proved]
    events += [watch.covers[name] & afterwards for name in covers]
    happened = Signal(len(events))
    m.d.comb += happened.eq(Cat(event & now & ~void for event in events))
    ports = [sync.clk, reset, happened, *free]
    return Model(rtlil.convert(m, ports=ports, emit_src=False), proved, covers)


def _blocks(name: str, fragment: Any) -> Iterator[tuple[str, Any]]:
    yield name, fragment
    for child, child_name, _ in fragment.subfragments:
        if name in _WIRING:
            yield from _blocks(child_name, child)
        elif child_name == "divider":
            yield f"{name}_divider", child


def _component(fragment: Any) -> Any:
    return next(origin for origin in fragment.origins if isinstance(origin, wiring.Component))


def _members(block: Any, direction: wiring.Flow) -> list[Any]:
    members = block.signature.flatten(block)
    values = (Value.cast(value) for _, member, value in members if member.flow == direction)
    return [value for value in values if isinstance(value, Signal) and len(value)]


def _checks(fragments: dict[str, Any], platform: Formal) -> Iterator[tuple[str, Any]]:
    """The checks that the blocks state about themselves, named by where they are."""
    paths: dict[int, str] = {}
    waiting = list(fragments.items())
    while waiting:
        path, fragment = waiting.pop()
        paths |= {id(origin): path for origin in fragment.origins or ()}
        if path not in _WIRING:
            waiting += [(f"{path}.{name}", child) for child, name, _ in fragment.subfragments]
    for module, claim, condition in platform.checks:
        yield f"{paths[id(module)]}: {claim}", condition


def _provers(claims: dict[str, Any]) -> dict[str, int]:
    """The place in the plan of each claim's proof. No claim may be left without one."""
    provers = {
        name: place
        for place, proof in enumerate(PROOFS)
        for name in _matching(claims, proof.proves)
    }
    if orphans := claims.keys() - provers.keys():
        raise QiattnError(f"no proof in the plan proves {sorted(orphans)}")
    return provers


def _matching(names: Iterable[str], patterns: tuple[str, ...]) -> list[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise QiattnError(f"the plan's pattern {pattern!r} matches nothing")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
