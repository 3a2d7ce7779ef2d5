// A stand-in for as much of Vitis's ap_uint and ap_axiu as the kernel uses.
#pragma once
#include <cstdint>

template <int Bits> class ap_uint {
    uint64_t value = 0;

public:
    ap_uint() = default;
    template <typename T> ap_uint(T from) : value((uint64_t)from & ~0ull >> (64 - Bits)) {}
    uint64_t to_uint64() const { return value; }
    operator uint64_t() const { return value; }
};

template <int Data, int User, int Id, int Dest> struct ap_axiu {
    ap_uint<Data> data;
    ap_uint<Data / 8> keep, strb;
    ap_uint<1> last;
};
