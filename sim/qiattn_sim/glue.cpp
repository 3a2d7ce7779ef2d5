// Clocks the Verilated core, or the engine, and plays the far ends of its AXI interfaces.
// core.py mirrors these signatures.

#include <cstdint>
#include <cstring>

#include "Vtop.h"
#include "ddr.h"
#include "glue.h"
#include "verilated.h"

#define API extern "C" __attribute__((visibility("default")))

struct Simulation {
    VerilatedContext context;
    Vtop core{&context};
    Streams streams{};
    Ddr ddr;
};

static const size_t BEAT_BYTES = sizeof(Vtop::s_axis_tdata);
static const int BUS_TIMEOUT_CYCLES = 64;

// The core's outputs all come from registers, so those read here are the ones at the next edge.
static void tick(Simulation *sim) {
    Vtop &core = sim->core;
    Streams &s = sim->streams;
    core.s_axis_tvalid = s.source_beats != 0;
    core.s_axis_tlast = s.source_tlast && s.source_beats == 1;
    if (core.s_axis_tvalid) std::memcpy(&core.s_axis_tdata, s.source, BEAT_BYTES);
    core.m_axis_tready = s.sink_beats != 0 && !s.sink_ended;
    if (core.s_axis_tvalid && core.s_axis_tready) {
        s.source += BEAT_BYTES;
        s.source_beats--;
    }
    if (core.m_axis_tvalid && core.m_axis_tready) {
        std::memcpy(s.sink, &core.m_axis_tdata, BEAT_BYTES);
        s.sink += BEAT_BYTES;
        s.sink_beats--;
        s.sink_ended = core.m_axis_tlast;
    }
#ifdef qiattn_engine
    sim->ddr.tick(core, s.cycle);
#endif
    core.aclk = 0;
    core.eval();
    core.aclk = 1;
    core.eval();
    s.cycle++;
    s.irq = core.irq;
}

static bool wait_for(Simulation *sim, const CData &signal) {
    for (int cycle = 0; !signal && cycle < BUS_TIMEOUT_CYCLES; cycle++) tick(sim);
    return signal;
}

API Simulation *sim_open() {
    Simulation *sim = new Simulation;
    sim->core.aresetn = 0;
    tick(sim);
    sim->core.aresetn = 1;
    sim->core.s_axi_wstrb = 0xF;
    sim->core.s_axi_bready = sim->core.s_axi_rready = 1;
    return sim;
}

API void sim_close(Simulation *sim) { delete sim; }

API Streams *sim_streams(Simulation *sim) { return &sim->streams; }

API Memory *sim_memory(Simulation *sim) { return &sim->ddr.memory; }

// Runs for `cycles`, or until the sink takes its last beat: a TLAST, or all that it has room for.
API void sim_run(Simulation *sim, uint64_t cycles) {
    const Streams &s = sim->streams;
    const bool receiving = s.sink_beats && !s.sink_ended;
    while (cycles-- && !(receiving && (s.sink_ended || !s.sink_beats))) tick(sim);
}

// Gives the register's value, or -1 if the core does not answer.
API int64_t sim_read(Simulation *sim, uint32_t address) {
    Vtop &core = sim->core;
    core.s_axi_araddr = address;
    core.s_axi_arvalid = 1;
    const bool taken = wait_for(sim, core.s_axi_arready);
    tick(sim);
    core.s_axi_arvalid = 0;
    const int64_t value = taken && wait_for(sim, core.s_axi_rvalid) ? int64_t{core.s_axi_rdata} : -1;
    tick(sim);
    return value;
}

// Gives 0, or -1 if the core does not answer.
API int64_t sim_write(Simulation *sim, uint32_t address, uint32_t value) {
    Vtop &core = sim->core;
    core.s_axi_awaddr = address;
    core.s_axi_wdata = value;
    core.s_axi_awvalid = core.s_axi_wvalid = 1;
    const bool taken = wait_for(sim, core.s_axi_awready);
    tick(sim);
    core.s_axi_awvalid = core.s_axi_wvalid = 0;
    const bool answered = taken && wait_for(sim, core.s_axi_bvalid);
    tick(sim);
    return answered ? 0 : -1;
}
