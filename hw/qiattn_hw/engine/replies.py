"""Queues a reply's beats, and brings every tile to an end with one status."""

from amaranth import Cat, Module, Mux, ResetInserter, Signal
from amaranth.lib import wiring
from amaranth.lib.fifo import SyncFIFOBuffered
from amaranth.lib.wiring import In, Out

from qiattn.engine import tiles
from qiattn.engine.tiles import Fault
from qiattn_hw.bus.axi import tile_stream
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import BEAT_BITS
from qiattn_hw.flow.pipeline import flow
from qiattn_hw.flow.stage import record

_DEPTH = 64
# The cycles that ``stop`` takes to reach the masters, and their ``idle`` to come back.
_STOP_CYCLES = 6


class Replies(wiring.Component):
    """A tile that finishes ends as one that fails does: all is reset, once no burst is open.

    Parameters:
        claims_past_room: the claims that may still follow a fall of ``room``.

    Members:
        opened, finished: a tile has begun, and has given all its beats.
        fault: not 0 if the tile must be given up. The first one is reported.
        reset, discard: the commands.
        room, claim, beats: from the datapath.
        memory_idle: from the masters.
        stop: hold the rest of the engine in reset.
        busy: a tile has begun, and its status has not left.
        statuses: each one's fault, as it joins the queue.
        packets: AXI4-Stream.
    """

    def __init__(self, *, claims_past_room: int) -> None:
        self.claims_past_room = claims_past_room
        super().__init__(
            {
                "opened": In(1),
                "finished": In(1),
                "fault": In(layouts.FAULT_BITS),
                "reset": In(1),
                "discard": In(1),
                "room": Out(1),
                "claim": In(1),
                "beats": In(flow(BEAT_BITS)),
                "memory_idle": In(1),
                "stop": Out(1),
                "busy": Out(1),
                "statuses": Out(flow(layouts.FAULT_BITS)),
                "packets": Out(tile_stream(tiles.LANES)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        packets, statuses, discarding = self.packets, self.statuses, Signal()
        queue = SyncFIFOBuffered(width=BEAT_BITS + 1, depth=_DEPTH + 1)
        m.submodules.queue = ResetInserter(discarding)(queue)
        status = Cat(record(m, layouts.STATUS, fault=statuses.p), 1)
        m.d.comb += [
            queue.w_en.eq(self.beats.valid & ~self.stop | statuses.valid),
            queue.w_data.eq(Mux(self.stop, status, self.beats.p)),
            queue.r_en.eq(packets.ready),
            packets.valid.eq(queue.r_rdy),
            packets.p.eq(queue.r_data),
        ]
        # Beats that are in the queue, or on their way to it.
        owed, left = Signal(range(_DEPTH + 1)), packets.valid & packets.ready
        m.d.sync += [
            owed.eq(Mux(self.stop, 0, owed + self.claim - left)),
            self.room.eq(owed < _DEPTH - self.claims_past_room),
        ]

        fault = Mux(self.reset | self.discard, Fault.ABORTED, self.fault)
        m.d.sync += [statuses.valid.eq(0), discarding.eq(discarding | self.discard & self.busy)]
        stopped = Signal(range(_STOP_CYCLES + 1))
        with m.FSM():
            with m.State("idle"):
                m.d.sync += [statuses.p.eq(0), stopped.eq(0), discarding.eq(0)]
                with m.If(self.opened):
                    m.d.sync += self.busy.eq(1)
                    m.next = "running"
            with m.State("running"), m.If(fault.any() | self.finished):
                m.d.sync += [statuses.p.eq(fault), self.stop.eq(1)]
                m.next = "stopping"
            with m.State("stopping"):
                with m.If(stopped != _STOP_CYCLES):
                    m.d.sync += stopped.eq(stopped + 1)
                with m.Elif(self.memory_idle & (queue.level == 0)):
                    m.d.sync += statuses.valid.eq(1)
                    m.next = "leaving"
            with m.State("leaving"), m.If(discarding | left):
                m.d.sync += [self.busy.eq(0), self.stop.eq(0)]
                m.next = "idle"
        return m
