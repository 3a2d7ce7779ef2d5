/* Requests on stdin to answers on stdout, in qiattn_sim.qemu's formats. Each buffer is an
 * allocation of its exact size, so that AddressSanitizer sees any access outside it. */
#include <stdio.h>
#include <stdlib.h>

#include "qiattn_kernel.h"

static uint16_t *read_words(size_t count)
{
    uint16_t *words = malloc(count * sizeof *words);
    if (fread(words, sizeof *words, count, stdin) != count)
        abort();
    return words;
}

int main(void)
{
    for (uint64_t count; fread(&count, sizeof count, 1, stdin);) {
        const uint32_t words = (uint32_t)count - QI_TILE_HEADER_WORDS;
        uint16_t *header = read_words(QI_TILE_HEADER_WORDS), *rows = read_words(words);
        uint16_t *reply = malloc(words * sizeof *reply);
        for (uint32_t at = 0; at < words; at++)
            reply[at] = 0xDEAD;
        const uint32_t answer[2] = {qi_kernel_tile(header, rows, words, reply), 0};
        if (words && qi_header_is_valid(header) != (answer[0] != QI_FAULT_BAD_HEADER))
            abort();
        fwrite(answer, sizeof answer, 1, stdout);
        fwrite(reply, sizeof *reply, words, stdout);
        free(header);
        free(rows);
        free(reply);
    }
    return 0;
}
