// A stand-in for as much of Vitis's hls::stream as the kernel uses.
#pragma once
#include <queue>
#include <stdexcept>

namespace hls {
template <typename T> class stream {
    std::queue<T> items;

public:
    stream() = default;
    stream(const stream &) = delete;
    bool empty() const { return items.empty(); }
    void write(const T &item) { items.push(item); }
    T read()
    {
        if (empty())
            throw std::runtime_error("read of an empty stream: hardware would wait for ever");
        const T item = items.front();
        items.pop();
        return item;
    }
};
}
