/* On QEMU's Zynq: with the rate that the board file reports, time passes the same under any
 * prescaler. QEMU exits with 0 if it does. */
#include "qiattn_board.h"

enum { SYS_EXIT = 0x18, RUN_TIME_ERROR = 0x20023, APPLICATION_EXIT = 0x20026 };
uint32_t semihost(uint32_t operation, uintptr_t argument);
void spin(uint32_t instructions);

void crashed(void) { semihost(SYS_EXIT, RUN_TIME_ERROR); }

int main(void) {
    for (uint32_t prescaler = 0; prescaler < 4; prescaler++) {
        qi_board_write(0xF8F00208u, prescaler << 8);
        const uint32_t divisor = qi_board_start_clock();
        const uint64_t start = qi_board_now();
        spin(1000000); /* 100,000 ticks, undivided */
        const uint32_t ticks = (uint32_t)(qi_board_now() - start) * divisor;
        if (ticks < 99900 || ticks > 100100) crashed();
    }
    semihost(SYS_EXIT, APPLICATION_EXIT);
}
