/* The engine's tiles: stores, steps and loads.
 *
 * A tile's items are its writes, and then its key/value heads. A slice that has only writes is
 * sent as a store. A slice that starts at a later head is sent as a step on a cache that begins at
 * that head. Each reply ends in a status, which the next slice's reply overwrites.
 */
#include "tasks.h"

#define BEAT QI_ENGINE_BEAT
#define MASK(NAME) (UINT32_MAX >> (32 - QI_ENGINE_##NAME##_BITS))
/* No field of the engine's crosses a multiple of 32 bits. */
#define GET(words, NAME) \
    (word_at(words, QI_ENGINE_##NAME##_AT) >> QI_ENGINE_##NAME##_AT % 32 & MASK(NAME))
#define SET(words, NAME, value) set_bits(words, QI_ENGINE_##NAME##_AT, MASK(NAME), value)

static uint32_t word_at(const volatile uint16_t *words, uint32_t bit) {
    return words[bit / 32 * 2] | (uint32_t)words[bit / 32 * 2 + 1] << 16;
}

static void set_bits(uint16_t *words, uint32_t bit, uint32_t mask, uint32_t value) {
    const uint32_t word = (word_at(words, bit) & ~(mask << bit % 32)) | value << bit % 32;
    words[bit / 32 * 2] = (uint16_t)word;
    words[bit / 32 * 2 + 1] = (uint16_t)(word >> 16);
}

static bool is_load(const uint16_t *header) {
    return GET(header, HEADER_KIND) == QI_ENGINE_KIND_LOAD;
}

static uint32_t heads_of(const uint16_t *header) {
    return GET(header, HEADER_KIND) == QI_ENGINE_KIND_STEP ? GET(header, HEADER_HEADS) : 0;
}

/* A key/value head's part of a request, which is also its part of the reply. */
static uint32_t bytes_for_each_head(const uint16_t *header) {
    return GET(header, HEADER_GROUP) * (2 * GET(header, HEADER_WIDTH) + BEAT);
}

/* A key/value head's part of the cache, or 0 if the engine has no such width. */
static uint32_t cache_for_each_head(const uint16_t *header) {
    static const struct {
        uint32_t width, sure_bytes, page_bytes;
    } LAYOUTS[] = QI_ENGINE_LAYOUTS;
    const uint32_t pages = (GET(header, HEADER_CAPACITY) + QI_ENGINE_PAGE - 1) / QI_ENGINE_PAGE;
    for (unsigned i = 0; i < sizeof LAYOUTS / sizeof *LAYOUTS; i++) {
        if (LAYOUTS[i].width != GET(header, HEADER_WIDTH)) continue;
        return LAYOUTS[i].sure_bytes + pages * LAYOUTS[i].page_bytes;
    }
    return 0;
}

/* Only what cutting relies on, and that the cache is in the window. The engine checks the rest. */
static int accepts(const uint16_t header[QI_TILE_HEADER_WORDS]) {
    const uint32_t size = GET(header, HEADER_SIZE), room = qi.config.cache_bytes;
    const uint32_t start = GET(header, HEADER_BASE) - qi.config.region_address - qi_arena_end();
    const uint32_t each = cache_for_each_head(header);
    return each && start <= room && size <= room - start &&
           (uint64_t)heads_of(header) * each <= size;
}

static uint32_t reply_bytes(const qi_job *job) {
    if (!is_load(job->header)) return heads_of(job->header) * bytes_for_each_head(job->header) + BEAT;
    return (GET(qi_body(job), DESCRIPTOR_BEATS) + 1) * BEAT;
}

/* What writes cost, by their number and their bytes in the request. */
static uint64_t write_cycles(uint32_t writes, uint32_t bytes) {
    return (uint64_t)writes * QI_ENGINE_CYCLES_PER_WRITE + bytes / BEAT * QI_ENGINE_CYCLES_PER_BEAT;
}

/* Adds as many writes to the cut as fit. They end at `end`. */
static bool take_writes(const qi_job *job, qi_cut *cut, uint32_t end) {
    const uint32_t writes = GET(job->header, HEADER_WRITES);
    if (!cut->items.at && write_cycles(writes, end) <= qi.config.slice_cycles) {
        /* They are not read, to save time. The engine refuses a bad one. */
        cut->items.size = writes;
        cut->body.size = end;
        cut->cycles = (uint32_t)write_cycles(writes, end);
    }
    while (qi_end(cut->items) < writes) {
        if (qi_end(cut->body) >= end) return false;
        const uint32_t beats = GET(qi_body(job) + qi_end(cut->body) / 2, DESCRIPTOR_BEATS);
        const uint32_t bytes = (1 + beats) * BEAT, cycles = (uint32_t)write_cycles(1, bytes);
        if (cut->items.size && cut->cycles + cycles > qi.config.slice_cycles) return true;
        cut->items.size++;
        cut->body.size += bytes;
        cut->cycles += cycles;
    }
    return qi_end(cut->body) == end;
}

/* Adds as many heads as fit. One head is never cut, however long it is. */
static void take_heads(const qi_job *job, qi_cut *cut, uint32_t writes_end) {
    const uint32_t writes = GET(job->header, HEADER_WRITES), heads = heads_of(job->header);
    const uint32_t first = qi_end(cut->items) - writes, each = bytes_for_each_head(job->header);
    const uint64_t writing = write_cycles(writes, writes_end);
    const uint32_t attending = job->given.cycles > writing ? job->given.cycles - (uint32_t)writing : 0;
    const uint32_t cycles = attending / heads + 1, slice = qi.config.slice_cycles;
    uint32_t count = cut->cycles < slice ? (slice - cut->cycles) / cycles : 0;
    /* A token's few writes go with the first head, and save a slice. */
    if (!count && cut->cycles <= slice / 8) count = 1;
    if (count > heads - first) count = heads - first;
    cut->items.size += count;
    cut->body.size += count * each;
    cut->cycles += count * cycles;
    cut->reply = (qi_span){first * each, count * each + BEAT};
}

static bool size_cut(const qi_job *job, qi_cut *cut) {
    const uint32_t body = qi_body_bytes(job), writes = GET(job->header, HEADER_WRITES);
    if (is_load(job->header)) {
        cut->body.size = body;
        cut->reply.size = job->reply_bytes;
        cut->cycles = job->given.cycles;
        return body == BEAT && job->reply_bytes <= QI_ENGINE_MOST_BYTES;
    }
    const uint32_t queries = job->reply_bytes - BEAT;
    if (body % BEAT || queries > body) return false;
    cut->reply = (qi_span){0, BEAT};
    const bool has_heads = heads_of(job->header), is_past_writes = cut->items.at > writes;
    if (!is_past_writes && !take_writes(job, cut, body - queries)) return false;
    if (has_heads && qi_end(cut->items) >= writes) take_heads(job, cut, body - queries);
    return cut->body.size != 0;
}

static uint32_t writes_among(const qi_job *job, uint32_t first_items) {
    const uint32_t writes = GET(job->header, HEADER_WRITES);
    return first_items < writes ? first_items : writes;
}

static uint32_t heads_in(const qi_slice *slice) {
    const qi_span items = slice->cut.items;
    return items.size - (writes_among(slice->job, qi_end(items)) - writes_among(slice->job, items.at));
}

static void slice_header(const qi_slice *slice, uint16_t header[QI_TILE_HEADER_WORDS]) {
    const qi_job *job = slice->job;
    const qi_span items = slice->cut.items;
    uint16_t made[QI_TILE_HEADER_WORDS];
    __builtin_memcpy(made, job->header, QI_HEADER_BYTES);
    if (!is_load(made)) {
        const uint32_t heads = heads_in(slice), first = items.at - writes_among(job, items.at);
        const uint32_t skipped = first * cache_for_each_head(made);
        SET(made, HEADER_KIND, heads ? QI_ENGINE_KIND_STEP : QI_ENGINE_KIND_STORE);
        SET(made, HEADER_WRITES, items.size - heads);
        SET(made, HEADER_HEADS, heads);
        SET(made, HEADER_BASE, GET(made, HEADER_BASE) + skipped);
        SET(made, HEADER_SIZE, GET(made, HEADER_SIZE) - skipped);
    }
    __builtin_memcpy(header, made, QI_HEADER_BYTES);
}

/* Whatever the host has claimed, this holds for the largest group and every token fetched. */
static uint64_t most_cycles(const qi_slice *slice) {
    const uint32_t tokens = GET(slice->job->header, HEADER_TOKENS);
    const uint32_t each = QI_ENGINE_MOST_CYCLES_PER_HEAD + tokens * QI_ENGINE_MOST_CYCLES_PER_TOKEN;
    return write_cycles(slice->cut.items.size, slice->cut.body.size + slice->cut.reply.size) +
           (uint64_t)heads_in(slice) * each;
}

const qi_kind qi_engine_kind = {
    .unit = QI_ENGINE,
    .accepts = accepts,
    .reply_bytes = reply_bytes,
    .size_cut = size_cut,
    .slice_header = slice_header,
    .most_cycles = most_cycles,
};
