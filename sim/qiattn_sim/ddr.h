// The memory behind the engine's two HP ports. engine.py mirrors Memory, and states its timing.
#pragma once

#include <cstdint>
#include <cstring>
#include <deque>

struct Memory {
    uint8_t *bytes;
    uint64_t size;             // a burst that reaches past it is answered with DECERR
    uint64_t latency;          // cycles from an address to its first word, or to a write's response
    uint64_t most_open;        // bursts that a port accepts at once
    uint64_t millibytes;       // that all ports together may move in a cycle
};

class Ddr {
  public:
    Memory memory{};

    // Drives the engine's inputs, and carries out the transfers of the coming clock edge.
    template <class Engine> void tick(Engine &e, uint64_t now) {
        // Bandwidth that goes unused is lost, but for the fraction of a word.
        allowance = (allowance < WORD ? allowance : WORD - 1) + memory.millibytes;
        const bool second_first = !reads[0].empty() && !reads[1].empty() &&
                                  reads[1].front().due < reads[0].front().due;
        for (const bool second : {second_first, !second_first}) {
            if (second) answer(reads[1], now, e.m_axi1_rvalid, e.m_axi1_rdata, e.m_axi1_rresp, e.m_axi1_rlast);
            else answer(reads[0], now, e.m_axi0_rvalid, e.m_axi0_rdata, e.m_axi0_rresp, e.m_axi0_rlast);
        }
        e.m_axi0_arready = accept(reads[0], 0, now, e.m_axi0_arvalid, e.m_axi0_araddr, e.m_axi0_arlen);
        e.m_axi1_arready = accept(reads[1], 0, now, e.m_axi1_arvalid, e.m_axi1_araddr, e.m_axi1_arlen);

        e.m_axi0_wready = !writes.empty() && allowance >= WORD;
        if (e.m_axi0_wready && e.m_axi0_wvalid) {
            Burst &burst = writes.front();
            if (!burst.response) std::memcpy(memory.bytes + burst.address, &e.m_axi0_wdata, 8);
            burst.due = now + memory.latency;
            if (advance(burst)) responses.push_back(burst), writes.pop_front();
        }
        e.m_axi0_awready = accept(writes, responses.size(), now, e.m_axi0_awvalid, e.m_axi0_awaddr, e.m_axi0_awlen);
        e.m_axi0_bvalid = !responses.empty() && responses.front().due <= now;
        if (e.m_axi0_bvalid) e.m_axi0_bresp = responses.front().response, responses.pop_front();
    }

  private:
    struct Burst {
        uint64_t address, words, due;
        uint8_t response;
    };
    static const uint64_t WORD = 8000;  // in millibytes
    std::deque<Burst> reads[2], writes, responses;
    uint64_t allowance = 0;

    bool accept(std::deque<Burst> &open, size_t others, uint64_t now, bool valid, uint64_t address, uint64_t length) {
        if (open.size() + others >= memory.most_open) return false;
        const uint8_t response = address + 8 * (length + 1) > memory.size ? 3 : 0;
        if (valid) open.push_back({address, length + 1, now + memory.latency, response});
        return true;
    }

    void answer(std::deque<Burst> &open, uint64_t now, uint8_t &valid, uint64_t &data, uint8_t &response, uint8_t &last) {
        valid = !open.empty() && open.front().due <= now && allowance >= WORD;
        if (!valid) return;
        Burst &burst = open.front();
        if (!(response = burst.response)) std::memcpy(&data, memory.bytes + burst.address, 8);
        if ((last = advance(burst))) open.pop_front();
    }

    // Gives whether that was the burst's last word.
    bool advance(Burst &burst) {
        allowance -= WORD;
        burst.address += 8;
        return --burst.words == 0;
    }
};
