"""The engine between cocotbext-axi's models, with a RAM on its ports and a watch on its bursts."""

import random

import cocotb
import numpy as np
from bench import Ports, pauses
from cocotb.triggers import RisingEdge
from cocotbext.axi import AxiRamRead, AxiRamWrite, AxiReadBus, AxiWriteBus
from cocotbext.axi.axi_channels import AxiARSink, AxiAWSink

from qiattn.engine import registers
from qiattn.engine.layout import BLOCK
from qiattn.engine.tiles import Fault
from qiattn.registers import STATE
from qiattn_sim import trials
from qiattn_sim.checker import cut_short, partly_written

MEMORY_BYTES = 1 << 18
WORD_BYTES = 8
#: The least that the engine's ports must be given as their window, for any trial.
WHOLE = range(BLOCK, MEMORY_BYTES - BLOCK)

# The models check for AXI4's widths. They work as well with AXI3's.
AxiARSink._signal_widths = AxiARSink._signal_widths | {"arlen": 4, "arlock": 2}
AxiAWSink._signal_widths = AxiAWSink._signal_widths | {"awlen": 4, "awlock": 2}


class _Ram(AxiRamRead):
    async def _read(self, address, length):
        self.refuse(address)
        return await super()._read(address, length)


class _WrittenRam(AxiRamWrite):
    async def _write(self, address, data):
        self.refuse(address)
        await super()._write(address, data)


class EngineBench(Ports):
    """Any burst that breaks a rule fails the test at once.

    Attributes:
        memory, expected: the RAM's bytes, and what they should be.
        broken: the addresses of the words that are answered with SLVERR.
        bursts: how many addresses have been taken.
    """

    named_registers, counter_registers = registers.MAP.named(), registers.COUNTERS

    def __init__(self, dut):
        super().__init__(dut)
        self.expected = trials.noise(self.rng, MEMORY_BYTES)
        storage = bytearray(self.expected.tobytes())
        self.memory = np.frombuffer(storage, np.int8)
        self.window, self.broken, self.bursts = range(0), set(), 0
        options = self.clocking | {"mem": storage}
        self.readers = [_Ram(AxiReadBus.from_prefix(dut, f"m_axi{n}"), **options) for n in (0, 1)]
        self.writer = _WrittenRam(AxiWriteBus.from_prefix(dut, "m_axi0"), **options)
        self.latency = 0
        for ram in (*self.readers, self.writer):
            ram.refuse = self._refuse
        self._open = 0
        for ram in self.readers:
            self._watch(ram.ar_channel, "ar", ram.r_channel)
        self._watch(self.writer.aw_channel, "aw", self.writer.b_channel)

    @classmethod
    async def start(cls, dut, gaps=0.0, backpressure=0.0, stalls=0.0, latency=0, window=WHOLE):
        """``stalls`` is for every channel of the RAM, and ``latency`` is the most for a burst."""
        bench = await super().start(dut, gaps, backpressure)
        bench.latency, writer = latency, bench.writer
        channels = [writer.aw_channel, writer.w_channel, writer.b_channel]
        channels += [each for ram in bench.readers for each in (ram.ar_channel, ram.r_channel)]
        for channel in channels if stalls else ():
            channel.set_pause_generator(pauses(stalls))
        if window is not None:
            await bench.set_window(window)
        return bench

    async def set_window(self, window):
        await self.lite.write_dword(registers.WINDOW_START.offset, window.start)
        await self.lite.write_dword(registers.WINDOW_STOP.offset, window.stop)
        self.window = window

    def play(self, *scene, **options):
        return trials.play(trials.Scene(*scene, **options), self.rng)

    def place(self, trial):
        """Put the trial's cache in memory."""
        self.memory[trial.span] = self.expected[trial.span] = trial.before

    async def run(self, *in_turn):
        """Send trials that follow each other back to back, and compare replies and memory."""
        self.place(in_turn[0])
        await self.check(*in_turn)
        self.expected[in_turn[-1].span] = in_turn[-1].after
        self.check_at_rest()

    async def receive_fault(self, trial, fault):
        """Take the reply of a trial that may have been cut short. Gives whether it was."""
        reply = await self.receive()
        was_cut = self.fault_of(reply) != Fault.NONE
        due = cut_short(trial, len(reply), fault) if was_cut else trial.reply
        np.testing.assert_array_equal(reply, due)
        self.check_partly_written(trial)
        return was_cut

    def check_partly_written(self, trial):
        self.expected[trial.span] = partly_written(trial, self.memory[trial.span])
        self.check_at_rest()

    def check_at_rest(self):
        """No burst is open or waiting, and all of memory is right."""
        dut = self.dut
        assert self._open == 0
        for channel in ("m_axi0_ar", "m_axi1_ar", "m_axi0_aw", "m_axi0_w", "m_axi0_b"):
            assert getattr(dut, f"{channel}valid").value == 0
        assert dut.m_axi0_rvalid.value == dut.m_axi1_rvalid.value == 0
        assert np.array_equal(self.memory, self.expected)

    async def wait_until_idle(self):
        while (await self.read(STATE))["busy"]:
            pass

    def _refuse(self, address):
        if address in self.broken:
            raise OSError("the model answers this with SLVERR")

    def _watch(self, addresses, name, responses):
        """Check each address as it is taken, and hold it back from the RAM for a random time."""
        addresses.queue_occupancy_limit = responses.queue_occupancy_limit = 24
        taken, give, answer = addresses.queue.put_nowait, addresses.recv, responses.bus.drive

        def check(burst):
            start = int(getattr(burst, f"{name}addr"))
            last = start + WORD_BYTES * int(getattr(burst, f"{name}len"))
            assert 1 << int(getattr(burst, f"{name}size")) == WORD_BYTES
            # So it has at most 16 words, and crosses no 4 KiB boundary.
            assert start // BLOCK == last // BLOCK
            assert start in self.window
            assert last in self.window
            self._open, self.bursts = self._open + 1, self.bursts + 1
            burst.due = self._now() + random.randint(0, self.latency)
            taken(burst)

        async def give_late():
            burst = await give()
            while self._now() < burst.due:
                await RisingEdge(self.dut.aclk)
            return burst

        def count(response):
            self._open -= getattr(response, "rlast", True)
            answer(response)

        addresses.queue.put_nowait, addresses.recv, responses.bus.drive = check, give_late, count

    @staticmethod
    def _now():
        return cocotb.simtime.get_sim_time("ns") // 10
