/* The kinds of tile that the firmware takes. */
#include "tasks.h"

extern const qi_kind qi_rows_kind, qi_engine_kind;

const qi_kind *qi_kind_of(const uint16_t header[QI_TILE_HEADER_WORDS]) {
    switch (QI_HEADER_FIELD(header, KIND)) {
        case QI_TILE_KIND_ROWS: return &qi_rows_kind;
        case QI_ENGINE_KIND_STORE:
        case QI_ENGINE_KIND_STEP:
        case QI_ENGINE_KIND_LOAD: return &qi_engine_kind;
        default: return NULL;
    }
}
