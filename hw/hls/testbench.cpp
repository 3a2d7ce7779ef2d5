// C simulation. Usage: testbench REQUESTS REPLIES, two files of packets from vectors.py.
// A reply that ends in a fault is to be discarded, so only its fault is compared.
#include <cstdio>
#include <fstream>
#include <vector>

#include "qiattn_top.h"

typedef std::vector<uint64_t> packet;

static std::vector<packet> read_packets(const char *path)
{
    std::vector<packet> packets;
    std::ifstream file(path, std::ios::binary);
    for (uint64_t words; file.read((char *)&words, sizeof words);) {
        packet beats(words / QI_LANES);
        for (uint64_t &beat : beats)
            file.read((char *)&beat, QI_LANES * sizeof(uint16_t));
        packets.push_back(beats);
    }
    return packets;
}

static bool reply_is(qi_stream &stream, const packet &expected)
{
    packet reply;
    for (bool ended = false; !ended;) {
        if (stream.empty())
            return false;
        const qi_beat beat = stream.read();
        if (beat.keep.to_uint64() != (1u << QI_LANES * sizeof(uint16_t)) - 1)
            return false;
        reply.push_back(beat.data.to_uint64());
        ended = beat.last;
    }
    const uint64_t fault = QI_FIELD(expected.back(), STATUS_FAULT);
    return fault ? QI_FIELD(reply.back(), STATUS_FAULT) == fault : reply == expected;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return std::puts("usage: testbench REQUESTS REPLIES"), 2;
    const std::vector<packet> requests = read_packets(argv[1]), replies = read_packets(argv[2]);
    if (requests.empty() || requests.size() != replies.size())
        return std::puts("the two files must hold as many packets, and at least one"), 2;

    qi_stream in, out;
    for (const packet &request : requests)
        for (size_t at = 0; at < request.size(); at++) {
            qi_beat beat;
            beat.data = request[at];
            beat.keep = -1;
            beat.strb = -1;
            beat.last = at + 1 == request.size();
            in.write(beat);
        }
    while (!in.empty())
        qiattn_top(in, out);

    for (size_t tile = 0; tile < replies.size(); tile++)
        if (!reply_is(out, replies[tile]))
            return std::printf("tile %u differs\n", (unsigned)tile), 1;
    if (!out.empty())
        return std::puts("there are more replies than requests"), 1;
    std::printf("%u tiles match\n", (unsigned)replies.size());
    return 0;
}
