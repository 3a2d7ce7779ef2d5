"""A design between cocotbext-axi's models, and what the core ought to answer."""

import logging
import random
from typing import NamedTuple

import numpy as np
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles
from cocotbext.axi import AxiLiteBus, AxiLiteMaster, AxiStreamBus, AxiStreamSink, AxiStreamSource

from qiattn import registers, tile
from qiattn.diagnostics.stimulus import random_config, random_rows
from qiattn.settings import quantise
from qiattn_sim.package.vectors import reply_to

#: Simulated time, at 10 ns a cycle.
TIMEOUT = {"timeout_time": 5, "timeout_unit": "ms"}


class Tile(NamedTuple):
    request: np.ndarray
    reply: np.ndarray


def pauses(chance):
    """Short pauses at random, and now and then one longer than any queue in the core."""
    while True:
        if random.random() < chance / 300:
            yield from [True] * random.randrange(50, 400)
        yield random.random() < chance


def with_fields(request, fields, at=0, **changes):
    """A copy of a request, with other values in the header or descriptor at word ``at``."""
    bits = int.from_bytes(request[at:].tobytes(), "little")
    ones = {name: (1 << fields[name].width) - 1 for name in changes}
    bits = bits & ~fields.encode(**ones) | fields.encode(**changes)
    changed = np.frombuffer(bits.to_bytes(request[at:].nbytes, "little"), np.uint16)
    return np.concatenate([request[:at], changed])


class Ports:
    """The streams and the registers, which the core and the engine both have."""

    named_registers, counter_registers = registers.REGISTERS, registers.COUNTERS

    def __init__(self, dut):
        self.dut = dut
        self.lanes = len(dut.s_axis_tdata) // 16
        self.rng = np.random.default_rng(random.getrandbits(32))
        logging.getLogger(f"cocotb.{dut._name}").setLevel(logging.ERROR)
        self.clocking = clocking = {
            "clock": dut.aclk,
            "reset": dut.aresetn,
            "reset_active_level": False,
        }
        self.source = AxiStreamSource(AxiStreamBus.from_prefix(dut, "s_axis"), **clocking)
        self.sink = AxiStreamSink(AxiStreamBus.from_prefix(dut, "m_axis"), **clocking)
        self.lite = AxiLiteMaster(AxiLiteBus.from_prefix(dut, "s_axi"), **clocking)

    @classmethod
    async def start(cls, dut, gaps=0.0, backpressure=0.0):
        Clock(dut.aclk, 10, "ns").start()
        bench = cls(dut)
        for port, chance in ((bench.source, gaps), (bench.sink, backpressure)):
            if chance:
                port.set_pause_generator(pauses(chance))
        await bench.reset()
        return bench

    async def reset(self):
        self.dut.aresetn.value = 0
        await self.wait(2)
        self.dut.aresetn.value = 1
        await self.wait(1)

    async def wait(self, cycles):
        await ClockCycles(self.dut.aclk, cycles)

    def send(self, words):
        self.source.send_nowait(words.tobytes())

    async def send_without_tlast(self, words):
        """cocotbext-axi always ends a frame, so this drives the pins while its source is idle."""
        await self.wait(2)
        for beat in words.reshape(-1, self.lanes):
            self.dut.s_axis_tdata.value = int.from_bytes(beat.tobytes(), "little")
            self.dut.s_axis_tvalid.value = 1
            await self.wait(1)
            while not self.dut.s_axis_tready.value:
                await self.wait(1)
        self.dut.s_axis_tvalid.value = 0

    async def receive(self):
        return np.frombuffer(bytes((await self.sink.recv()).tdata), np.uint16)

    async def expect(self, *tiles):
        for each in tiles:
            np.testing.assert_array_equal(await self.receive(), each.reply)

    async def check(self, *tiles):
        """Send tiles back to back, and compare every bit of their replies."""
        for each in tiles:
            self.send(each.request)
        await self.expect(*tiles)

    def fault_of(self, reply):
        return tile.STATUS.decode(int(reply[-self.lanes]))["fault"]

    async def read(self, register):
        value = await self.lite.read_dword(register.offset)
        return register.fields.decode(value) if register.fields else value

    async def write(self, register, **fields):
        await self.lite.write_dword(register.offset, register.fields.encode(**fields))

    async def counters(self):
        return {n: await self.lite.read_qword(r.offset) for n, r in self.counter_registers.items()}

    async def events(self):
        events = await self.read(self.named_registers["EVENTS"])
        return {name for name, is_set in events.items() if is_set}


class Bench(Ports):
    """The core."""

    def tile(self, lengths, config=None, rows=None):
        """A request with noise in all its padding, and the reply that the model gives."""
        lengths, lanes = np.array(lengths), self.lanes
        rows = random_rows(self.rng, lengths) if rows is None else rows
        settings = quantise(config or random_config(self.rng))
        request = [tile.pack(rows, lengths, settings, lanes)[: tile.HEADER_WORDS]]
        for row, n in zip(rows, lengths, strict=True):
            noise = self.rng.integers(0, 1 << 16, lanes - 1 + -n % lanes)
            request += [[n], noise[: lanes - 1], row[:n].view(np.uint16), noise[lanes - 1 :]]
        reply = reply_to(rows, lengths, settings, lanes)
        return Tile(np.concatenate(request).astype(np.uint16), reply)
