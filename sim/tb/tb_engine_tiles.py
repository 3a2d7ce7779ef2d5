"""Valid tiles: every bit of each reply, and of memory, equals the fixed-point model's."""

import cocotb
from bench import TIMEOUT
from engine_bench import EngineBench

from qiattn import Config
from qiattn.engine.layout import BEAT, BLOCK
from qiattn_sim import trials
from qiattn_sim.trials import Scene

ROUGH = {"gaps": 0.2, "backpressure": 0.4, "stalls": 0.2, "latency": 100}

# Each width and each group comes with one page and with more, at level 0 and not.
SCENES = [
    Scene(1, 64, heads=3, group=8),
    Scene(1, 128, group=1, level=0),
    Scene(2, 96, heads=2, group=5, new=2),
    Scene(63, 64, group=4, level=0, new=63),
    Scene(64, 128, group=1),
    Scene(65, 96, group=4, level=0),
    Scene(65, 64, heads=2, group=1, level=50),
    Scene(127, 64, group=5, level=50),
    Scene(128, 64, group=8, level=0),
    Scene(129, 128, group=8, level=50),
    Scene(129, 128, group=5, level=0, new=0),
    Scene(193, 96, group=1, level=50),
    Scene(193, 64, heads=2, group=4, spare=100),
]


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(scene=SCENES)
async def steps_around_page_edges(dut, scene):
    bench = await EngineBench.start(dut, **ROUGH)
    await bench.run(*bench.play(*scene).steps)


@cocotb.test(**TIMEOUT)
@cocotb.parametrize((("width", "memory"), [(64, ROUGH), (96, {}), (128, {"latency": 300})]))
async def a_store_a_step_and_a_load_back_to_back(dut, width, memory):
    bench = await EngineBench.start(dut, **memory)
    played = bench.play(66, width, group=2, level=50)
    assert played.stores
    await bench.run(*played.stores, *played.steps, trials.load(played.load, 0, 40 * BLOCK))


@cocotb.test(**TIMEOUT)
async def writes_of_every_length_and_place(dut):
    bench = await EngineBench.start(dut, **ROUGH)
    stores = [bench.play(1).load]
    for size in range(BEAT, BLOCK + 1, BEAT):
        offsets = [n * BLOCK + at for n, at in enumerate(range(0, BLOCK - size + 1, BEAT))]
        stores.append(trials.store(stores[-1], offsets, size, bench.rng))
    await bench.run(*stores[1:])


@cocotb.test(**TIMEOUT)
async def a_sink_that_stalls_until_everything_is_full(dut):
    bench = await EngineBench.start(dut)
    played = bench.play(1, 128, heads=2, group=8, configs=(Config(),))
    for trial in (played.steps[0], trials.load(played.load, 0, 300 * BLOCK)):
        bench.sink.pause = True
        running = cocotb.start_soon(bench.run(trial))
        await bench.wait(2500)
        # The engine has come to a stand, with its reply unfinished.
        bursts = bench.bursts
        await bench.wait(100)
        assert (bench.bursts, dut.m_axis_tvalid.value) == (bursts, 1)
        bench.sink.pause = False
        await running
