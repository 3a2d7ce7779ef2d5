"""What is claimed, and what must be reachable, of all of the engine but its datapath."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value

from qiattn.engine.layout import BLOCK
from qiattn.engine.tiles import Fault
from qiattn_hw.bus.axi import HP_BITS
from qiattn_hw.engine.datapath import Datapath
from qiattn_hw.engine.engine import Engine
from qiattn_hw.engine.layouts import BLOCK_BEATS
from qiattn_hw.engine.memory.masters import MOST_OPEN, is_in_cache, is_in_window
from qiattn_hw.flow.pipeline import delay_flag, register
from qiattn_hw.formal import axi
from qiattn_hw.formal.ledger import balance

_WORD_BYTES = HP_BITS // 8
_BLOCK_SHIFT = (BLOCK - 1).bit_length()


class _NoDatapath(Datapath):
    """No proof keeps the datapath, and it takes seconds to elaborate."""

    def elaborate(self, platform: object) -> Module:
        return Module()


def hollow_engine() -> Engine:
    """The engine at its real sizes, with only the ports of its datapath."""
    return Engine(datapath=_NoDatapath)


class EngineClaims:
    """Watches an engine, given its blocks by name, and drives none of it.

    Attributes:
        given: what AXI promises of the engine's inputs, and two facts about the datapath.
        claims: what must hold in every cycle.
        covers: what must be possible.
    """

    def __init__(self, m: Module, blocks: dict[str, Any]) -> None:
        self.claims: dict[str, Any] = {}
        self.covers: dict[str, Any] = {}
        self._blocks = blocks
        self.given = axi.manager_rules(m, blocks["engine"].control)
        self._datapath(m)
        self._registers_and_replies(m)
        is_open = self._bursts(m)
        self._write_data(m)
        self._tiles(m, is_open)

    def _datapath(self, m: Module) -> None:
        datapath, working = self._blocks["datapath"], Signal()
        reset, bursts = delay_flag(m, self._blocks["replies"].stop), datapath.bursts
        m.d.sync += working.eq((working | datapath.work.start | datapath.work.load.valid) & ~reset)
        self.given["datapath: it only reads"] = ~(bursts.valid & bursts.p.write)
        self.given["datapath: it reads only between its start and its reset"] = (
            working | ~bursts.valid
        )

    def _registers_and_replies(self, m: Module) -> None:
        engine, control = self._blocks["engine"], self._blocks["control"]
        replies, discard = engine.replies, delay_flag(m, control.commands.discard)
        self.claims |= axi.subordinate_rules(m, engine.control, outstanding=1)
        self.claims |= axi.sender_rules(m, "replies", replies, unless=discard)
        self.covers["replies: a beat waits through a soft reset, then leaves"] = delay_flag(
            m, axi.stalled(replies) & control.commands.reset
        ) & axi.transfer(replies)
        moved = _changed(m, control.settings)
        self.claims["window: it ignores writes while busy"] = ~(moved & register(m, control.busy))
        self.covers["window: it is written"] = moved

    def _bursts(self, m: Module) -> Any:
        """The address channels. Gives whether any burst is on offer or unanswered."""
        engine, masters = self._blocks["engine"], self._blocks["masters"]
        writes, channels, unanswered, counts = engine.writes, {}, [], {}
        for number, port in enumerate(engine.reads):
            channels[f"AR{number}"] = port.ar
            ended = port.r.valid & port.r.p.last
            unanswered.append(balance(m, axi.transfer(port.ar), ended, most=MOST_OPEN))
            self.given[f"R{number}: data follows its address"] = (
                ~port.r.valid | unanswered[-1].any()
            )
            arrival = masters.arrivals[number]
            due = port.ar.valid + unanswered[-1] + (arrival.valid & arrival.p.last)
            counts[f"AR{number}"] = masters.open_reads[number], due
        channels["AW"] = writes.aw
        for sent in (axi.transfer(writes.aw), axi.transfer(writes.w) & writes.w.p.last):
            unanswered.append(balance(m, sent, writes.b.valid, most=MOST_OPEN))
        self.given["B: a response follows its address and its data"] = ~writes.b.valid | (
            unanswered[-2].any() & unanswered[-1].any()
        )
        counts["AW"] = masters.open_writes, writes.aw.valid + unanswered[-2]
        counts["W"] = masters.open_writes, masters.sending + unanswered[-1]
        for name, (counted, due) in counts.items():
            is_right = (counted == due) & (counted <= MOST_OPEN)
            self.claims[f"counts: the open bursts of {name} are counted"] = is_right

        for name, channel in channels.items():
            self.claims |= axi.sender_rules(m, name, channel)
            self.covers[f"{name}: an address waits through a clear, then leaves"] = delay_flag(
                m, axi.stalled(channel) & masters.clear
            ) & axi.transfer(channel)
            address, absent = channel.p.address, ~channel.valid
            block, last = (
                address[_BLOCK_SHIFT:],
                address[:_BLOCK_SHIFT] + _WORD_BYTES * channel.p.length,
            )
            self.claims |= {
                f"address: {name} stays in one block": absent | (last + _WORD_BYTES <= BLOCK),
                f"address: {name} is in the cache": absent | is_in_cache(block, masters.cache),
                f"address: {name} is in the window": absent | is_in_window(block, masters.window),
            }
            self.covers[f"address: {name} has all of the window's last block"] = (
                channel.valid & channel.p.length.all() & (block + 1 == masters.window.stop)
            )
        for fault in (Fault.BAD_HEADER, Fault.CACHE_FULL, Fault.OUTSIDE_WINDOW):
            self.covers[f"address: one is refused as {fault.name}"] = masters.fault == fault

        offered = [channel.valid for channel in (*channels.values(), writes.w)]
        is_open = Cat(*offered, *unanswered).any()
        given, is_first_cycle = masters.bursts.valid, ~delay_flag(m, 1)
        stays = is_first_cycle | delay_flag(m, masters.idle & ~given)
        self.claims |= {
            "idle: no burst is open": ~(masters.idle & is_open),
            "idle: it falls when a burst is given": ~(masters.idle & delay_flag(m, given)),
            "idle: it holds until then": masters.idle | ~stays,
        }
        self.covers["idle: it follows a bus error"] = masters.idle & delay_flag(
            m, masters.fault == Fault.BUS_ERROR, 3
        )
        return is_open

    def _write_data(self, m: Module) -> None:
        """A burst's words start with the offer of its address, so one count follows them."""
        masters, port = self._blocks["masters"], self._blocks["engine"].writes
        aw, w, earlier = port.aw, port.w, Signal(range(2 * BLOCK_BEATS + 1))
        is_new = aw.valid & ~delay_flag(m, axi.stalled(aw))
        owed = Mux(is_new, aw.p.length + 1, earlier)
        m.d.sync += earlier.eq(owed - axi.transfer(w))
        self.claims |= axi.sender_rules(m, "W", w) | {
            "W: a word belongs to a burst": ~w.valid | owed.any(),
            "W: a burst has all its words before the next begins": ~(is_new & earlier.any()),
            "W: WLAST marks word AWLEN + 1": ~w.valid | (w.p.last == (owed == 1)),
            "data: an open write never waits for its words": w.valid | ~owed.any(),
        }
        self.covers["W: a burst is finished during a clear"] = (
            axi.transfer(w)
            & w.p.last
            & delay_flag(m, masters.clear & (owed == 2 * BLOCK_BEATS), 15)
        )

        # Beats that the masters have taken, and that no burst has been given for yet.
        bursts, spare = masters.bursts, Signal(range(4 * BLOCK_BEATS))
        is_write = bursts.valid & bursts.p.write & ~masters.clear
        used = Mux(is_write & bursts.ready, bursts.p.beats, 0)
        m.d.sync += spare.eq(
            Mux(masters.clear, 0, spare + axi.transfer(masters.write_beats) - used)
        )
        self.claims["beats: a write is given once just its beats are in"] = ~is_write | (
            spare == bursts.p.beats
        )
        self.covers["beats: a whole block is written"] = is_write & (spare == BLOCK_BEATS)

    def _tiles(self, m: Module, is_open: Any) -> None:
        intake, masters, replies = (self._blocks[name] for name in ("intake", "masters", "replies"))
        for name in ("cache", "window"):
            moved = _changed(m, getattr(masters, name))
            self.claims[f"still: the {name} changes only when idle"] = ~moved | masters.idle
        statuses = replies.statuses
        unended = balance(m, intake.opened, statuses.valid, most=1)
        self.claims |= {
            "tiles: no burst is open at a status": ~(statuses.valid & is_open),
            "tiles: no burst is open unless busy": replies.busy | ~is_open,
            "tiles: each has at most one status": unended.any() | ~statuses.valid,
            "tiles: each has its status before busy falls": replies.busy | ~unended.any(),
            "tiles: none opens in a discard, or while busy": ~(
                intake.opened & (replies.discard | replies.busy)
            ),
        }
        for fault in Fault:
            self.covers[f"tiles: one ends with {fault.name}"] = statuses.valid & (
                statuses.p == fault
            )


def _changed(m: Module, value: Any) -> Any:
    """Whether it differs from a cycle ago, other than by a reset."""
    bits = Value.cast(value)
    return (bits != register(m, bits)) & delay_flag(m, 1)
