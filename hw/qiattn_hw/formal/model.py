"""One proof's view of its design, as a circuit whose outputs say what has happened."""

from collections.abc import Callable, Iterable, Iterator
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
from qiattn_hw.formal.engine_claims import EngineClaims, hollow_engine
from qiattn_hw.formal.plan import CORE_PROOFS, ENGINE_PROOFS, SIZES, Proof


class _Subject(NamedTuple):
    """A design, and all that is proved of it.

    Attributes:
        wiring: the blocks that only join others, the top one first. They are in every proof.
        outer: the blocks that rely on what is given. Proofs without them assume none of it.
    """

    design: Callable[[], wiring.Component]
    watch: Callable[[Module, dict[str, Any]], Claims | EngineClaims]
    proofs: tuple[Proof, ...]
    wiring: tuple[str, ...]
    outer: set[str]


_SUBJECTS = (
    _Subject(
        lambda: Core(sizes=SIZES), Claims, CORE_PROOFS, ("core", "datapath"), {"control", "intake"}
    ),
    _Subject(
        hollow_engine, EngineClaims, ENGINE_PROOFS, ("engine",), {"control", "intake", "masters"}
    ),
)


class Model(NamedTuple):
    """A circuit with an output for each of ``claims``, high if it fails, then for each cover."""

    rtlil: str
    claims: list[str]
    covers: list[str]


def build(proof: Proof) -> Model:
    """The design without the blocks that ``proof`` leaves out, whose outputs become inputs."""
    platform, m = Formal(), Module()
    m.domains.sync = sync = ClockDomain()
    subject = next(each for each in _SUBJECTS if proof in each.proofs)
    top = subject.wiring[0]
    m.submodules[top] = design = Fragment.get(subject.design(), platform)
    fragments = dict(_blocks(top, design, subject.wiring))
    blocks = {name: _component(fragment) for name, fragment in fragments.items()}
    watch = subject.watch(m, blocks)
    claims = watch.claims | dict(_checks(fragments, platform, subject.wiring))
    provers = _provers(claims, subject.proofs)

    free = _members(blocks[top], wiring.In)
    left_out = [name for name in fragments if name not in (*subject.wiring, *proof.keeps)]
    removed = [fragments[name] for name in left_out]
    for parent in fragments.values():
        parent.subfragments = [child for child in parent.subfragments if child[0] not in removed]
    for name in left_out:
        free += _members(blocks[name], wiring.Out)

    place = subject.proofs.index(proof)
    assumed = _matching(claims, proof.assumes)
    given = watch.given.values() if subject.outer & {*proof.keeps} else ()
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


def _blocks(name: str, fragment: Any, joiners: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    yield name, fragment
    for child, child_name, _ in fragment.subfragments:
        if name in joiners:
            yield from _blocks(child_name, child, joiners)
        elif child_name == "divider":
            yield f"{name}_divider", child


def _component(fragment: Any) -> Any:
    return next(origin for origin in fragment.origins if isinstance(origin, wiring.Component))


def _members(block: Any, direction: wiring.Flow) -> list[Any]:
    members = block.signature.flatten(block)
    values = (Value.cast(value) for _, member, value in members if member.flow == direction)
    return [value for value in values if isinstance(value, Signal) and len(value)]


def _checks(
    fragments: dict[str, Any], platform: Formal, joiners: tuple[str, ...]
) -> Iterator[tuple[str, Any]]:
    """The checks that the blocks state about themselves, named by where they are."""
    paths: dict[int, str] = {}
    waiting = list(fragments.items())
    while waiting:
        path, fragment = waiting.pop()
        paths |= {id(origin): path for origin in fragment.origins or ()}
        if path not in joiners:
            waiting += [(f"{path}.{name}", child) for child, name, _ in fragment.subfragments]
    for module, claim, condition in platform.checks:
        yield f"{paths[id(module)]}: {claim}", condition


def _provers(claims: dict[str, Any], proofs: tuple[Proof, ...]) -> dict[str, int]:
    """The place in the plan of each claim's proof. No claim may be left without one."""
    provers = {
        name: place
        for place, proof in enumerate(proofs)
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
