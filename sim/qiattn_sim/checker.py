"""Runs trials on the Verilated engine, and fails at the first bit that is not the model's."""

from typing import NamedTuple

import numpy as np

from qiattn import tile
from qiattn.engine import latency, tiles
from qiattn.engine.layout import BEAT, Layout
from qiattn.engine.registers import COUNTERS
from qiattn.engine.tiles import Fault, Kind
from qiattn.errors import DeviceError
from qiattn.kinds import Job
from qiattn.registers import CONTROL, STATE, read_counters
from qiattn_sim.engine import STATED_TIMING, SimulatedEngine, Timing
from qiattn_sim.trials import Trial, Trials, noise

#: Room for two of the widest heads with the longest context.
MEMORY_BYTES = 10 << 20


class Abort(NamedTuple):
    """A way to give up a tile.

    Attributes:
        discard: which command. A discard resets the sender and the receiver as well.
        sender_stops: whether the rest of the request never comes.
        receiver_stalls: whether the reply is refused until after the command.
    """

    discard: bool = False
    sender_stops: bool = False
    receiver_stalls: bool = False


ABORTS = (
    *(Abort(False, stops, stalls) for stops in (False, True) for stalls in (False, True)),
    *(Abort(True, True, stalls) for stalls in (False, True)),
)


class Checker:
    """An engine whose memory is noise. Each trial brings its cache, so any may follow any other.

    Its methods raise ``DeviceError`` if the engine does anything wrong.
    """

    def __init__(self, rng: np.random.Generator, memory_bytes: int = MEMORY_BYTES) -> None:
        self.engine = SimulatedEngine(noise(rng, memory_bytes))
        self._expected = self.engine.memory.copy()

    def run(self, trial: Trial, timing: Timing = STATED_TIMING) -> int:
        """Check the reply, all of memory, the bytes read and the bound. Gives the cycles taken."""
        engine = self.engine
        self._prepare(trial, timing)
        engine.write(CONTROL.offset, CONTROL.fields.encode(clear_counters=1))
        began = engine.cycle
        reply = engine.exchange(Job(trial.request, len(trial.reply), _patience(trial, timing)))
        cycles = engine.cycle - began
        _require(np.array_equal(reply, trial.reply), "the reply is not the model's")
        self._expected[trial.span] = trial.after
        self._check_memory()
        read, due = read_counters(engine.read, COUNTERS)["bytes_read"], _bytes_read(trial)
        _require(read == due, f"it read {read} bytes, not {due}")
        most = bound(trial)
        _require(timing != STATED_TIMING or cycles <= most, f"it took {cycles} cycles, over {most}")
        return cycles

    def run_all(self, trials: Trials, timing: Timing = STATED_TIMING) -> None:
        """Every tile of a scene."""
        for trial in (*trials.stores, *trials.steps, trials.load):
            self.run(trial, timing)

    def abort(self, trial: Trial, cycle: int, how: Abort, timing: Timing = STATED_TIMING) -> bool:
        """Give a command this long after a tile began. Gives whether the tile was cut short."""
        engine, patience = self.engine, _patience(trial, timing)
        self._prepare(trial, timing)
        engine.send(trial.request)
        engine.receive(0 if how.receiver_stalls else len(trial.reply))
        engine.run(cycle)
        if how.sender_stops:
            engine.send(np.empty(0))
        if how.discard:
            was_cut = not engine.ended
            engine.receive(0)
            engine.write(CONTROL.offset, CONTROL.fields.encode(discard=1))
        else:
            engine.write(CONTROL.offset, CONTROL.fields.encode(reset=1))
            if how.receiver_stalls:
                engine.receive(len(trial.reply))
            engine.run(0 if engine.ended else patience)
            _require(engine.ended, "the reply did not end")
            was_cut = tile.fault_of(engine.received, tiles.LANES) == Fault.ABORTED
            due = cut_short(trial, len(engine.received), Fault.ABORTED) if was_cut else trial.reply
            _require(np.array_equal(engine.received, due), "the reply is not the model's")

        deadline = engine.cycle + patience
        while engine.read(STATE.offset) or engine.sending:
            _require(engine.cycle < deadline, "it did not come to rest")
        self._expected[trial.span] = partly_written(trial, engine.memory[trial.span])
        self._check_memory()
        return was_cut

    def _prepare(self, trial: Trial, timing: Timing) -> None:
        self.engine.set_timing(timing)
        self.engine.memory[trial.span] = trial.before

    def _check_memory(self) -> None:
        given, due = (each.view(np.uint64) for each in (self.engine.memory, self._expected))
        _require(np.array_equal(given, due), "memory is not the model's")


def bound(trial: Trial) -> int:
    """The most cycles that the tile may take under the stated timing."""
    return latency.tile_cycles(trial.request, [int(each.sum()) for each in trial.fetched])


def cut_short(trial: Trial, words: int, fault: Fault) -> np.ndarray:
    """The reply of this length that ends with a fault. All before its status is still right."""
    status = np.frombuffer(tiles.beat(tiles.STATUS, fault=fault), np.uint16)
    return np.concatenate([trial.reply[: -tiles.LANES][: words - tiles.LANES], status])


def partly_written(trial: Trial, cache: np.ndarray) -> np.ndarray:
    """What equals ``cache`` if each of its beats is as before the tile, or as after it."""
    given, before, after = (each.reshape(-1, BEAT) for each in (cache, trial.before, trial.after))
    return np.where((given == after).all(1, keepdims=True), after, before).ravel()


def _bytes_read(trial: Trial) -> int:
    header = trial.header
    if header["kind"] != Kind.STEP:
        return trial.reply.nbytes - BEAT
    layout, dense = Layout(header["width"]), bool(header["dense"])
    return sum(
        layout.bytes_read(header["tokens"], int(each.sum()), dense=dense) for each in trial.fetched
    )


def _patience(trial: Trial, timing: Timing) -> int:
    """Cycles after which the engine has surely hung."""
    slowness = STATED_TIMING.bytes_per_cycle / timing.bytes_per_cycle
    slowness += timing.latency / timing.most_open
    return round((2 + slowness) * bound(trial)) + 10 * timing.latency


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise DeviceError(f"the engine failed a trial: {otherwise}")
